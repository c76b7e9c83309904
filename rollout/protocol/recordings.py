"""What a trainer asks about its recordings. A server answers these itself, and its engine never sees them."""

from typing import Annotated

import msgspec

from rollout.protocol.commands import Command, Count, ReplyT
from rollout.protocol.constraints import Constraint
from rollout.protocol.errors import InvalidRequest
from rollout.protocol.outputs import Completion
from rollout.protocol.sampling_params import SamplingParams

MAX_RECORDING_BYTES = 256 << 20  # for one recording, by default
MAX_RECORDED_BYTES = 8 << 30  # for all of a server's, by default
EXPIRY_SECONDS = 3600.0  # by default

_NOT_FOR_RECORDINGS = ("n", "tools", "top_logprobs", "prompt_logprobs")


class OpenedRecording(msgspec.Struct):
    """A new recording. Its agent calls the server's URL followed by `path`, with `api_key`."""

    recording_id: str
    path: str
    api_key: str
    server_url: str | None = None  # set by a client that has several


class RecordedTurn(Completion, kw_only=True):
    """One reply of the model, with what came between it and the turn that it continues.

    Its `routed_experts` begin at the last token of that turn, so that those of a line of turns can be joined.
    """

    parent: int | None  # the index of the turn that it continues
    new_prompt_ids: list[int]  # its prompt is the parent's prompt and tokens, followed by these
    new_messages: str  # as JSON, which has no limit on integers. The last is the reply
    constraint: Constraint | None = None


class Recorded(msgspec.Struct):
    """All that a recording holds."""

    turns: list[RecordedTurn]  # in the order in which they ended
    failures: dict[str, int]  # why requests have left no turn, and how many


class OpenRecording(Command[OpenedRecording]):
    """Opens a recording, whose turns are all drawn with `params`."""

    route = "/recordings/open"
    reply = OpenedRecording
    params: SamplingParams = SamplingParams()
    follow_template: bool = False
    max_bytes: Annotated[int, msgspec.Meta(ge=1, le=2**63 - 1)] = MAX_RECORDING_BYTES
    expires_after: Annotated[float, msgspec.Meta(ge=1, le=1e6)] = EXPIRY_SECONDS  # without any call
    least_epoch: Count = 0  # an engine with older weights refuses

    def __post_init__(self) -> None:
        defaults = SamplingParams()
        for name in _NOT_FOR_RECORDINGS:
            if getattr(self.params, name) != getattr(defaults, name):
                raise InvalidRequest(f"A recording's params cannot set {name}, which each of the agent's requests does")


class RecordingCommand(Command[ReplyT]):
    """The base of the commands about an open recording."""

    recording_id: str


class RenewRecording(RecordingCommand[None]):
    """Keeps a recording from expiring for another `expires_after` seconds."""

    route = "/recordings/renew"


class ReadRecording(RecordingCommand[Recorded]):
    """Returns what has been recorded so far, and leaves it there."""

    route = "/recordings/read"
    reply = Recorded


class CloseRecording(RecordingCommand[None]):
    """Forgets a recording and its key, and ends its agent's open requests."""

    route = "/recordings/close"


def unknown_recording_error() -> InvalidRequest:
    return InvalidRequest(
        "recording_id names no open recording. It has been closed or has expired, or its server has been restarted"
    )
