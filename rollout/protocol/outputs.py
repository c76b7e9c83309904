"""What the engine returns."""

from typing import TYPE_CHECKING, Literal, Self

import msgspec

from rollout.protocol.constraints import Constraint
from rollout.protocol.masks import SamplingMask
from rollout.protocol.policies import PolicyStatus

if TYPE_CHECKING:
    import numpy as np

FinishReason = Literal["stop", "length", "abort", "error"]
Transport = Literal["ipc", "broadcast", "http"]


_PER_TOKEN = ("token_ids", "logprobs", "weight_versions", "top_logprobs", "entropy", "loss_mask")


class RoutedExperts(msgspec.Struct):
    """The experts, best first, that each MoE layer chose at every position that has led to a token."""

    layers: int
    chosen: int  # the model's top_k
    id_bytes: Literal[1, 2]
    data: bytearray  # little-endian

    @property
    def position_bytes(self) -> int:
        return self.layers * self.chosen * self.id_bytes

    def numpy(self) -> "np.ndarray":
        """Returns the expert ids as [prompt tokens + output tokens - 1, layers, chosen]."""
        import numpy as np

        return np.frombuffer(self.data, f"<u{self.id_bytes}").reshape(-1, self.layers, self.chosen).astype(np.int16)

    def copy(self) -> Self:
        return msgspec.structs.replace(self, data=self.data[:])


class Completion(msgspec.Struct, kw_only=True):
    """All or part of what was generated for one sample. The fields before `text` have one entry a token."""

    token_ids: list[int] = []
    logprobs: list[float] = []
    weight_versions: list[int] = []
    top_logprobs: list[dict[int, float]] | None = None
    entropy: list[float] | None = None
    loss_mask: list[bool] | None = None  # false where only one token was allowed; None if that cannot happen
    if TYPE_CHECKING:
        sampling_mask: SamplingMask | None = None
    else:  # lists, which is how JSON has it, are accepted and converted
        sampling_mask: SamplingMask | list[list[int]] | None = None
    text: str = ""
    prompt_logprobs: list[float | None] | None = None
    prompt_top_logprobs: list[dict[int, float] | None] | None = None
    routed_experts: RoutedExperts | None = None
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None  # the stop string, or the id of the EOS or stop token
    error: str | None = None

    def __post_init__(self) -> None:
        if self.sampling_mask is not None:
            self.sampling_mask = SamplingMask.of(self.sampling_mask)

    def add(self, more: "Completion") -> None:
        """Appends the next part of the same sample, and takes its ending."""
        self.token_ids += more.token_ids
        self.logprobs += more.logprobs
        self.weight_versions += more.weight_versions
        if more.top_logprobs is not None:
            if self.top_logprobs is None:
                self.top_logprobs = []
            self.top_logprobs += more.top_logprobs
        if more.entropy is not None:
            if self.entropy is None:
                self.entropy = []
            self.entropy += more.entropy
        if more.loss_mask is not None:
            if self.loss_mask is None:
                self.loss_mask = []
            self.loss_mask += more.loss_mask
        if more.sampling_mask is not None:
            if self.sampling_mask is None:
                self.sampling_mask = SamplingMask()
            self.sampling_mask.extend(more.sampling_mask)
        if more.routed_experts:
            self.add_routes(more.routed_experts)
        self.text += more.text
        self.prompt_logprobs = more.prompt_logprobs or self.prompt_logprobs
        self.prompt_top_logprobs = more.prompt_top_logprobs or self.prompt_top_logprobs
        self.finish_reason = more.finish_reason
        self.stop_reason = more.stop_reason
        self.error = more.error

    def add_routes(self, more: RoutedExperts | None) -> None:
        if more and self.routed_experts:
            self.routed_experts.data += more.data
        elif more:
            self.routed_experts = more.copy()

    def copy(self) -> Self:
        """Returns a copy that `add` can change without changing this one."""
        names = (*_PER_TOKEN, "sampling_mask", "routed_experts")
        copies = {name: values.copy() for name in names if (values := getattr(self, name)) is not None}
        return msgspec.structs.replace(self, **copies)

    def truncate(self, length: int) -> None:
        """Keeps the first `length` tokens, and leaves `text` as it is."""
        if routes := self.routed_experts:
            dropped_bytes = (len(self.token_ids) - length) * routes.position_bytes
            del routes.data[len(routes.data) - dropped_bytes :]
        for name in _PER_TOKEN:
            if (values := getattr(self, name)) is not None:
                del values[length:]
        if self.sampling_mask is not None:
            self.sampling_mask.truncate(length)


class SampleDelta(Completion, kw_only=True):
    """The next part of sample number `index`, counted prompt-major. Its last part has a `finish_reason`."""

    index: int


class Sample(Completion, kw_only=True):
    """One completion of a prompt, with what is needed to resume it."""

    request_id: str
    prompt_index: int
    prompt_ids: list[int]
    seed: int
    constraint: Constraint | None = None  # with which a trainer can tell the tokens that were allowed


class WeightChange(msgspec.Struct):
    """How far new weights are from those before, as estimated from a sample of their values."""

    share: float  # of the values that differ
    relative_norm: float  # the norm of the difference, over that of the weights


class SyncReport(msgspec.Struct, kw_only=True):
    """What a committed sync has sent, and what it has cost."""

    version: int
    bytes: int
    seconds: float
    transport: Transport | Literal["disk", "none"]  # "none" for a snapshot
    staged: bool  # generation went on while the bytes arrived
    verified: bool  # the sender's checksums matched
    stall_seconds: float  # how much later running samples got their next token
    epoch: int = 0  # `Status.epoch` from this commit on, or the named policy's
    policy: str | None = None
    change: WeightChange | None = None  # of the adapter, if one is served. It is None if there was no such one before


class ModelInfo(msgspec.Struct, kw_only=True):
    """What is known at start. On a GPU, `kv_cache_tokens` and `staging` change in `Status` as the KV cache grows."""

    model: str
    implementation: str  # the native family, or "transformers"
    mixture_layers: int  # the number of MoE layers
    device: str
    dtype: str  # of the weights
    compute_dtype: str
    tp_size: int
    max_running: int
    threads: int
    vocab_size: int
    max_model_len: int
    kv_cache_tokens: int
    staging: bool
    timeout: float
    max_model_len_lowered_from: int | None = None  # the model's context, if the default KV cache cannot hold it

    @property
    def lowered_limit_error(self) -> str | None:
        """The error of a sample that reaches `max_model_len`, if that is a limit which the user did not set."""
        if self.max_model_len_lowered_from is None:
            return None
        return (
            f"The sample reached {self.max_model_len} tokens with its prompt, which is all that the KV cache is sure "
            f"to hold of the model's context of {self.max_model_len_lowered_from}. Give the cache more memory with "
            "colocated=False, memory_fraction or tp_size, or accept the limit by setting "
            f"max_model_len={self.max_model_len}"
        )


class RankHealth(msgspec.Struct):
    """What one worker was last seen doing."""

    name: str
    phase: str
    still_seconds: float  # for how long it has been silent, or has not advanced


class ReplicaStatus(msgspec.Struct):
    """Whether one replica takes requests, and why not."""

    name: str
    state: Literal["serving", "stale", "down"]  # a stale one waits for the next complete sync
    version: int | None
    error: str | None
    ranks: list[RankHealth] = []  # only in the reply to `GetHealth`


class Status(ModelInfo, kw_only=True):
    """The engine's current state, and its counters."""

    version: int
    epoch: int  # 0 at start, and then rises with every commit, as `version` need not
    fingerprint: str  # of the weights' values
    paused: bool
    asleep: bool
    has_weights: bool
    halted_for_sync: bool  # a sync is writing into the live weights
    syncing: bool = False  # a sync has begun, and has not been committed or aborted
    running: int
    waiting: int
    kv_tokens_used: int
    kv_tokens_unshared: int = 0  # what the running samples would use if they shared no prefix
    recurrent_states: int = 0  # how many the cache holds; 0 for a model that has none
    recurrent_states_used: int = 0  # by running samples
    prompt_tokens: int  # this and the rest count from the start
    computed_tokens: int  # rows that went through the model: prefill, decode and rebuilds
    generated_tokens: int
    preemptions: int
    drafted_tokens: int  # draft tokens that were verified; the rejected ones are not in `computed_tokens`
    accepted_tokens: int  # draft tokens that were accepted, and so saved their sample a step
    self_drafts: int  # times that a sample's own draft tokens were verified
    self_drafted_tokens: int  # the part of `drafted_tokens` that was in those, as the next is of `accepted_tokens`
    self_accepted_tokens: int
    policies: dict[str, PolicyStatus] = {}  # the named ones
    replicas: list[ReplicaStatus] = []  # if there are several; counts are then sums over them
