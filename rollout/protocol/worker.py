"""Messages between the frontend and its workers. Those for the weight receivers are in receiver.py."""

from typing import Any, Generic, Literal, TypeVar, get_args

import msgspec

from rollout.protocol.constraints import Constraint, GrammarVocabulary
from rollout.protocol.errors import Failure
from rollout.protocol.options import EngineOptions
from rollout.protocol.outputs import ModelInfo, SampleDelta, Status, WeightChange
from rollout.protocol.sampling_params import SamplingParams
from rollout.protocol.sync_commands import InFlight, Schema, Slice
from rollout.utils.zmq_endpoints import ZmqEndpoints

HEARTBEAT_SECONDS = 0.25

R = TypeVar("R")


class Store(msgspec.Struct):
    """Where the ranks of several hosts meet. Rank 0 inherits the listening socket."""

    host: str
    port: int
    fd: int


class WorkerSettings(msgspec.Struct):
    """What a worker is started with."""

    options: EngineOptions
    folder: str  # holds the model's config
    rank: int
    local_rank: int  # among all the ranks that share this host's devices, cores and memory
    local_ranks: int
    parent_pid: int
    endpoints: ZmqEndpoints
    frontend: str  # the address of the frontend's inbox
    store: Store | None


class Message(msgspec.Struct, Generic[R], tag=True, kw_only=True):
    """A message from the frontend that a worker answers with a `Reply`, whose value has the type `R`."""

    call: int = 0  # the number that the reply will carry

    @classmethod
    def reply_type(cls) -> Any:
        """Returns the `R` that this class was declared with."""
        (base,) = cls.__orig_bases__  # type: ignore[attr-defined]
        return get_args(base)[0]


# To the engine core


class Followers(msgspec.Struct, tag=True):
    """The first message: where the other ranks take their plans. It has no reply."""

    addresses: list[str]


class Request(msgspec.Struct, array_like=True):
    """Samples of one prompt, numbered from `first_id`."""

    first_id: int
    prompt_ids: list[int]
    params: SamplingParams
    seeds: list[int]
    outputs: list[list[int]]  # the tokens that each already has
    stop_ids: set[int]
    streamed: bool
    score_from: int = 0  # if set, nothing is drawn, and the tokens from this position on are scored
    constraint: Constraint | None = None


class Submit(Message[None]):
    """Queues the requests of one call."""

    requests: list[Request]
    refuse_if_asleep: bool
    least_epoch: int  # an engine with a lower one has been restarted, and refuses
    vocabulary: GrammarVocabulary | None = None  # comes with the first grammar


class Cancel(Message[None]):
    """Finishes samples with the tokens that they have."""

    sample_ids: list[int]
    reason: Literal["abort", "stop"] = "abort"  # the frontend finds stop strings


class Pause(Message[None]):
    """Stops steps until `Resume`. Running samples keep their KV."""


class Resume(Message[None]):
    """Ends a `Pause`."""


class Sleep(Message[None]):
    """Releases the device's memory. Running samples go back to the queue."""

    discard_weights: bool


class Wake(Message[None]):
    """Takes the memory back. With `weights_only`, the engine stays asleep."""

    weights_only: bool


class FlushCache(Message[None]):
    """Empties the prefix cache."""


class GetStatus(Message[Status]):
    """Is answered without waiting for pending steps."""


class HaltSteps(Message[None]):
    """Stops steps until each `HaltSteps` has had its `ReleaseSteps`."""


class ReleaseSteps(Message[None]):
    """Ends one `HaltSteps`."""


class BeginSync(Message[dict[str, int]]):
    """Is answered when the ranks can be written to.

    For a sync with an adapter, the reply holds the checksums of the tensors that may stay unchanged.
    """

    in_flight: InFlight
    partial: bool
    is_first: bool  # the load at start, which may round a checkpoint's few wider tensors
    after_epoch: int | None  # an engine that is past it refuses
    lora_ranks: dict[str, int]  # by weight, of the adapter that the sync brings
    stages_later: bool = False  # it sends `StageWeights` before any tensor that is not an adapter's
    policy: str | None = None
    is_snapshot: bool = False  # it starts from the live policy, and brings nothing


class StageWeights(Message[None]):
    """Makes room for the tensors of a sync that began with `stages_later`. On a GPU, that takes KV cache pages."""

    names: list[str] | None = None  # the tensors that will come, if the sender knows


class PrepareSync(Message[None]):
    """Is answered when the samples that came before it have finished. Steps then stop until the sync ends.

    Only a sync with in_flight="wait" sends it, since the engine core refuses no other commit.
    """


class Committed(msgspec.Struct):
    """The reply to `CommitSync`."""

    version: int
    staged: bool
    stall_seconds: float
    change: WeightChange | None = None


class CommitSync(Message[Committed]):
    """Makes the new weights live, and is answered when the samples that it interrupted have resumed."""

    version: int | None  # by default the next
    epoch: int
    checksums: dict[str, int]
    in_flight: InFlight | None  # in place of the one that the sync began with


class AbortSync(Message[None]):
    """Ends the open sync, if there is one. Samples that wait for weights then get an error."""


class DropPolicy(Message[None]):
    """Frees a named policy, and ends its samples with an error."""

    policy: str


CoreMessage = (
    Submit
    | Cancel
    | Pause
    | Resume
    | Sleep
    | Wake
    | FlushCache
    | GetStatus
    | HaltSteps
    | ReleaseSteps
    | BeginSync
    | StageWeights
    | PrepareSync
    | CommitSync
    | AbortSync
    | DropPolicy
)


# To the frontend


class Heartbeat(msgspec.Struct, tag=True):
    """Comes from each worker every `HEARTBEAT_SECONDS`."""

    rank: int
    activities: dict[str, int]  # what the rank is doing, each with a number that changes while it advances
    stack: list[str]  # of an activity that is standing still, innermost first
    in_collective: bool  # it is waiting for the other ranks, and so is not to blame for a stall


class Ready(msgspec.Struct, tag=True):
    """Says that a worker has started, and describes its model and its inboxes."""

    rank: int
    info: ModelInfo
    schema: Schema
    eos_ids: list[int]
    bucket_bytes: int
    slices: dict[str, Slice]
    host: str  # equal for ranks that can share memory
    loop_inbox: str  # of the engine core, or of another rank's loop of plans
    receiver_inbox: str


class Fatal(msgspec.Struct, tag=True):
    """Reports an error after which a worker cannot go on."""

    rank: int
    failure: Failure
    activities: list[str]  # what it was doing, which may be newer than its last heartbeat


class Reply(msgspec.Struct, tag=True):
    """Answers the `Message` that had the same `call`."""

    call: int
    value: Any = None
    failure: Failure | None = None


class TokenTotals(msgspec.Struct):
    """Sums over tokens that one version of the weights has drawn, whether or not their samples return entropy."""

    version: int
    tokens: int = 0
    logprob: float = 0.0
    entropy: float = 0.0


class Outputs(msgspec.Struct, tag=True):
    """Carries new tokens and finished samples.

    A streamed token that comes with nothing but its logprob may be an entry in the three lists, which costs both sides
    far less than a delta. Those tokens come before the deltas.
    """

    deltas: list[SampleDelta]  # `index` is the sample's id
    sample_ids: list[int] = []
    token_ids: list[int] = []
    logprobs: list[float] = []
    version: int = 0  # of the weights that drew `token_ids`
    totals: list[TokenTotals] = []  # of all tokens that have been drawn since the last message that had totals


class Exited(msgspec.Struct, tag=True):
    """Says that a worker's process has ended. It comes from that process's parent."""

    rank: int
    how: str


class Join(msgspec.Struct, tag=True):
    """Asks node 0 to admit another node."""

    node_rank: int
    nnodes: int
    config_digest: str
    inbox: str


FrontendMessage = Heartbeat | Ready | Fatal | Reply | Outputs | Exited | Join


# To a node


class Welcome(msgspec.Struct, tag=True):
    """Admits a node, which then starts its workers."""

    options: EngineOptions  # node 0's, which hold for all
    store: Store


class Dismiss(msgspec.Struct, tag=True):
    """Refuses a node, or tells it that the engine has ended."""

    problem: str | None
