"""What callers ask of an engine, embedded or over HTTP. Each command is also the body of its route."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec

from rollout.protocol.params import SamplingParams
from rollout.protocol.results import Sample, SampleDelta, Status, SyncReport, Transport

InFlight = Literal["recompute", "keep", "wait", "abort"]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Version = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
Prompt = str | list[int | dict[str, Any]]  # text, token ids or chat messages


class Command(msgspec.Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    route: ClassVar[str]
    reply: ClassVar[Any] = None


class Started(msgspec.Struct, tag="started"):
    """A generation's first event: its samples, still empty. Siblings after the first leave out their prompt."""

    samples: list[Sample]


class Progress(msgspec.Struct, tag="progress"):
    deltas: list[SampleDelta]


class Generate(Command):
    route = "/generate"
    prompts: list[Prompt]
    params: SamplingParams | list[SamplingParams] = SamplingParams()
    request_ids: list[str] | None = None
    stream: Literal["samples", "tokens"] | None = None
    refuse_if_asleep: bool = False


class Abort(Command):
    route = "/abort"
    request_ids: list[str] | None = None


class Pause(Command):
    route = "/pause"


class Resume(Command):
    route = "/resume"


class Sleep(Command):
    route = "/sleep"
    discard_weights: bool = False


class Wake(Command):
    route = "/wake"
    weights_only: bool = False


class FlushCache(Command):
    route = "/flush_cache"


class GetStatus(Command):
    route, reply = "/status", Status


class Schema(msgspec.Struct):
    """The tensors that make a complete set of weights."""

    shapes: dict[str, tuple[int, ...]]
    aliases: dict[str, str]  # a tied name, and the name in `shapes` that it stands for
    dtype: str
    may_round: bool


class SyncOpened(msgspec.Struct, kw_only=True):
    sync_id: str
    schema: Schema
    device: str
    tp_size: int
    bucket_bytes: int
    timeout: float
    link_id: str | None  # the link that the ranks hold, which the trainer that made it can use again


class SyncBegin(Command):
    route, reply = "/sync/begin", SyncOpened
    version: Version | None = None
    in_flight: InFlight = "recompute"
    partial: bool = False


class SyncCommand(Command):
    sync_id: str


class HostRing(msgspec.Struct, tag="host"):
    """Where one rank's shared buckets can be mapped from."""

    pid: int
    fd: int
    name: str


class CudaRing(msgspec.Struct, tag="cuda"):
    device_id: str
    handle: bytes
    size: int


Ring = HostRing | CudaRing


class Rendezvous(msgspec.Struct, forbid_unknown_fields=True):
    """The store of a broadcast group. The trainer hosts it as rank 0; engine rank r joins as r + 1."""

    host: str
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)]
    backend: Literal["gloo", "nccl"]
    device_id: str | None = None


class Connected(msgspec.Struct):
    link_id: str
    rings: list[Ring]


class SyncConnect(SyncCommand):
    """Replaces the ranks' link: with a broadcast group given a rendezvous, and otherwise with rings."""

    route, reply = "/sync/connect", Connected
    rendezvous: Rendezvous | None = None


class Piece(msgspec.Struct, forbid_unknown_fields=True):
    """Whole rows of a tensor, contiguous at `offset` in a bucket. A tensor's pieces come in order."""

    name: str
    dtype: str
    shape: tuple[Count, ...]
    first_row: Count
    rows: Count
    offset: Count


class SyncPut(SyncCommand):
    """One bucket: in `data`, or in a slot of the link."""

    route = "/sync/put"
    pieces: list[Piece]
    number: Count | None = None  # counts from 0, for buckets that are sent without waiting for the last
    transport: Transport = "http"
    data: memoryview | None = None
    slot: Count = 0
    size: Count = 0


class SyncHold(SyncCommand):
    """Keeps a sync alive and answers when it ends or after a while. Dropping the connection aborts the sync."""

    route, reply = "/sync/hold", bool


class SyncCommit(SyncCommand):
    route, reply = "/sync/commit", SyncReport
    checksums: dict[str, int] | None = None


class SyncAbort(SyncCommand):
    route = "/sync/abort"


class LoadFromDisk(Command):
    route, reply = "/sync/from_disk", SyncReport
    folder: str
    version: Version | None = None
    in_flight: InFlight = "recompute"


CALLS: tuple[type[Command], ...] = (
    *(Abort, Pause, Resume, Sleep, Wake, FlushCache, GetStatus),
    *(SyncBegin, SyncConnect, SyncPut, SyncHold, SyncCommit, SyncAbort, LoadFromDisk),
)
