"""What callers ask of an engine, embedded or over HTTP. Each command is also the body of its route."""

from typing import Annotated, Any, ClassVar, Generic, Literal, TypeVar

import msgspec

from rollout.protocol.errors import InvalidRequest
from rollout.protocol.outputs import ReplicaStatus, Sample, SampleDelta, Status
from rollout.protocol.sampling_params import MAX_SAMPLES, MAX_SIBLINGS, SamplingParams

Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
ReplyT = TypeVar("ReplyT", covariant=True)


class Group(msgspec.Struct, forbid_unknown_fields=True):
    """Samples of one prompt from an earlier call. Those that were aborted or never finished go on."""

    samples: Annotated[list[Sample], msgspec.Meta(min_length=1, max_length=MAX_SIBLINGS)]


Prompt = str | list[int | dict[str, Any]] | Group  # a list is token ids or chat messages


class Command(msgspec.Struct, Generic[ReplyT], kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """The base of all commands. Its type argument is its reply's type, which `reply` holds at run time."""

    route: ClassVar[str]
    reply: ClassVar[Any] = None


class Started(msgspec.Struct, tag="started"):
    """A generation's first event: its samples as they start. Siblings after the first leave out their prompt."""

    samples: list[Sample]
    epoch: int = 0  # the engine's `Status.epoch`, by which a client can tell later that it has been restarted


class Progress(msgspec.Struct, tag="progress"):
    """A generation's later events: what its samples have gained since the last one."""

    deltas: list[SampleDelta]


class Generate(Command[None]):
    """Generates samples for each prompt. `Channel.generate` answers it with a stream of events."""

    route = "/generate"
    prompts: list[Prompt]
    params: SamplingParams | list[SamplingParams] = SamplingParams()
    request_ids: list[str] | None = None
    stream: Literal["samples", "tokens"] | None = None
    refuse_if_asleep: bool = False
    least_epoch: Count = 0  # an engine with older weights refuses
    scored_ids: list[list[int]] | None = (
        None  # for each prompt, the tokens that its one sample scores and does not draw
    )

    def __post_init__(self) -> None:
        if self.num_samples > MAX_SAMPLES:
            raise InvalidRequest(f"One call may ask for at most {MAX_SAMPLES} samples (prompts × n)")

    @property
    def num_samples(self) -> int:
        if self.scored_ids is not None:
            return len(self.prompts)
        params = self.params if isinstance(self.params, list) else [self.params] * len(self.prompts)
        pairs = zip(self.prompts, params, strict=False)  # the input processor refuses lists of different lengths
        return sum(len(prompt.samples) if isinstance(prompt, Group) else each.n for prompt, each in pairs)

    @property
    def all_params(self) -> list[SamplingParams]:
        return self.params if isinstance(self.params, list) else [self.params]

    @property
    def grammars(self) -> list[tuple[str, str]]:
        """The distinct grammars that it draws under, each as the name of a field of `SamplingParams` and its text."""
        named = ((params, params.grammar_field) for params in self.all_params if self.scored_ids is None)
        return list(dict.fromkeys((name, getattr(params, name)) for params, name in named if name))

    @property
    def policies(self) -> set[str]:
        """The named policies that it asks for."""
        return {each.policy for each in self.all_params if each.policy is not None}

    def params_of(self, prompt_index: int) -> SamplingParams:
        return self.params[prompt_index] if isinstance(self.params, list) else self.params


class Prepare(Command[Started]):
    """Checks and tokenises a generation and derives its seeds, without running it."""

    route = "/prepare"
    reply = Started
    generate: Generate


class Abort(Command[None]):
    """Finishes these requests, or all, with the tokens that they have."""

    route = "/abort"
    request_ids: list[str] | None = None


class Pause(Command[None]):
    """Stops generation after the current step. Samples keep their KV, and new ones queue."""

    route = "/pause"


class Resume(Command[None]):
    """Ends a pause."""

    route = "/resume"


class Sleep(Command[None]):
    """Gives the KV cache's memory back, and with `discard_weights` that of the weights too."""

    route = "/sleep"
    discard_weights: bool = False


class Wake(Command[None]):
    """Takes memory back after a sleep. With `weights_only`, the engine stays asleep without a KV cache."""

    route = "/wake"
    weights_only: bool = False


class FlushCache(Command[None]):
    """Empties the prefix cache."""

    route = "/flush_cache"


class GetStatus(Command[Status]):
    """Returns the engine's state and counters."""

    route = "/status"
    reply = Status


class GetHealth(Command[list[ReplicaStatus]]):
    """Returns the state of each replica and its workers. It asks none of them, so a stuck one cannot block it."""

    reply = list[ReplicaStatus]
