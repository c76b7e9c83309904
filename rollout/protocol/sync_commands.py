"""The commands of a weight sync, and the replies to them. Each command is also the body of its route."""

from typing import Annotated, Any, Literal

import msgspec

from rollout.protocol.commands import Command, Count, ReplyT
from rollout.protocol.errors import InvalidRequest
from rollout.protocol.outputs import SyncReport, Transport
from rollout.protocol.policies import PolicyName

MAX_CAUSE_LENGTH = 2000

InFlight = Literal["recompute", "keep", "wait", "abort"]

Version = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]

Name = Annotated[str, msgspec.Meta(min_length=1, max_length=64)]

Folder = Annotated[str, msgspec.Meta(min_length=1, max_length=4096)]


class Whole(msgspec.Struct, array_like=True):
    """A fused tensor: under its name and this shape, a trainer may send the values of `parts` one after another."""

    shape: tuple[int, ...]
    parts: list[str]


def with_own_prefix(name: str, prefixes: dict[str, str]) -> str:
    """Replaces the start of a name, if that is one of `prefixes`."""
    for prefix, own_prefix in prefixes.items():
        if name.startswith(prefix):
            return own_prefix + name.removeprefix(prefix)
    return name


class ExpertStack(msgspec.Struct, array_like=True):
    """Describes a packed tensor, which has one projection of all the experts of a layer."""

    num_experts: int
    num_matrices: int  # of one expert: 2 for gate and up, or 1
    out_features: int  # of one matrix
    in_features: int
    is_interleaved: bool  # an expert is [in_features, outputs], and its matrices take the columns in turn


class Schema(msgspec.Struct):
    """The tensors that make a complete set of weights."""

    shapes: dict[str, tuple[int, ...]]
    aliases: dict[str, str]  # a tied name, and the name in `shapes` that it stands for
    dtype: str
    may_round: bool
    dtypes: dict[str, str] = {}  # of the tensors that are kept as precisely as they are used, whatever `dtype` is
    wholes: dict[str, Whole] = {}  # fused tensors, by name
    prefixes: dict[str, str] = {}  # how a multimodal model's names start, and how those in `shapes` do in their place
    ignored: list[str] = []  # patterns of other names, which checkpoints have and generation does not need
    adaptable: dict[str, tuple[int, int]] = {}  # the outputs and inputs of each weight that can take an adapter
    adaptable_experts: dict[str, ExpertStack] = {}  # the tensors in `wholes` that can take one as packed experts
    adapter_dtype: str = "float32"
    may_round_adapters: bool = False  # `may_round` alone covers master weights, and not updates that are merged in
    model_config: dict[str, Any] = {}  # the fields of the model's config that change its maths

    def own_name(self, name: str) -> str:
        """Returns the engine's name for a tensor of a multimodal model. Any other name is the engine's already."""
        return name if name in self.wholes else with_own_prefix(name, self.prefixes)

    def canonical(self, name: str) -> str:
        """Returns the name in `shapes` that a tied name stands for. Any other name stands for itself."""
        return self.aliases.get(name, name)

    def part_names(self, name: str) -> list[str]:
        """Returns the parts of a fused tensor. Any other tensor is its own only part."""
        name = self.own_name(name)
        return self.wholes[name].parts if name in self.wholes else [name]


class GetSchema(Command[Schema]):
    """Returns the names, shapes and dtypes that a sync must send."""

    route = "/schema"
    reply = Schema


class SyncOpened(msgspec.Struct, kw_only=True):
    """The reply to `SyncBegin`: what the sender needs to choose a transport and to fill buckets."""

    sync_id: str
    schema: Schema
    device: str
    ranks: int  # the number of workers, over all replicas
    bucket_bytes: int
    timeout: float
    link_id: str | None  # the link that the workers hold, which the trainer that made it can use again
    held: dict[str, int] = {}  # with an adapter: checksums, by which the sender skips unchanged tensors


class LastSync(msgspec.Struct, forbid_unknown_fields=True):
    """The last sync that a caller has made. An engine whose epoch is lower has been restarted since."""

    epoch: Count
    version: Version
    base_epoch: Count  # of the last one that brought more than an adapter


class NewVersion(Command[ReplyT]):
    """The base of the commands that begin a sync."""

    policy: PolicyName | None = None  # by default the live one
    version: Version | None = None
    in_flight: InFlight = "recompute"
    epoch: Count | None = None  # given where replicas must agree on it
    after_epoch: Count | None = None  # what `version` was counted from; an engine that is past it refuses
    last_sync: LastSync | None = None
    sync_id: Name | None = None  # a sender that chooses it can abort without having seen the reply

    def to_begin(self, **fields: Any) -> "SyncBegin":
        """Returns the `SyncBegin` of a sync that the engine fills by itself."""
        return SyncBegin(**{name: getattr(self, name) for name in NewVersion.__struct_fields__}, **fields)


class SyncBegin(NewVersion[SyncOpened]):
    """Begins a sync whose tensors the caller will send. A `partial` one need not send all of them."""

    route = "/sync/begin"
    reply = SyncOpened
    partial: bool = False
    adapter: dict[str, Annotated[int, msgspec.Meta(ge=1, le=4096)]] = {}  # noqa: RUF012 (each weight's LoRA rank)
    stages_later: bool = False  # the caller will send `SyncStage` before any tensor that is not the adapter's

    @property
    def is_adapter_alone(self) -> bool:
        return self.partial and bool(self.adapter)


class SyncCommand(Command[ReplyT]):
    """The base of the commands that act on a sync that has begun."""

    sync_id: str


class SyncStage(SyncCommand[None]):
    """Names the tensors that a sync with `stages_later` will bring, so that a GPU borrows only what they need."""

    route = "/sync/stage"
    names: list[str]


class HostRing(msgspec.Struct, tag="host"):
    """Where one rank's shared buckets can be mapped from."""

    pid: int
    fd: int
    name: str
    notice_socket: str = ""  # the file at which the rank takes notices from a trainer on its host


class CudaRing(msgspec.Struct, tag="cuda"):
    """The CUDA IPC handle with which one rank's shared buckets can be opened."""

    device_id: str
    handle: bytes
    size: int
    notice_socket: str = ""


Ring = HostRing | CudaRing


class Rendezvous(msgspec.Struct, forbid_unknown_fields=True):
    """The store of a broadcast group. The trainer hosts it as rank 0; engine rank r joins as first_rank + r."""

    host: str
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)]
    backend: Literal["gloo", "nccl"]
    size: Annotated[int, msgspec.Meta(ge=2, le=65536)]
    first_rank: Annotated[int, msgspec.Meta(ge=1, le=65535)] = 1
    device_id: str | None = None


class Slice(msgspec.Struct, array_like=True, frozen=True):
    """The part of a tensor that a rank keeps. A vector has one column."""

    first_row: int
    stop_row: int
    first_column: int
    stop_column: int

    def rows_among(self, first_row: int, rows: int) -> range:
        """Returns those of `rows` rows, from `first_row` on, that are in this slice."""
        return range(max(first_row, self.first_row), min(first_row + rows, self.stop_row))

    def overlaps(self, other: "Slice") -> bool:
        in_columns = self.first_column < other.stop_column and other.first_column < self.stop_column
        return in_columns and bool(self.rows_among(other.first_row, other.stop_row - other.first_row))


class Connected(msgspec.Struct):
    """The reply to `SyncConnect`."""

    link_id: str
    rings: list[Ring]
    slices: list[dict[str, Slice]]  # what goes into each ring


class SyncConnect(SyncCommand[Connected]):
    """Replaces the workers' link: with a broadcast group given a rendezvous, and otherwise with rings."""

    route = "/sync/connect"
    reply = Connected
    rendezvous: Rendezvous | None = None


class Piece(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    """Rows of a tensor, contiguous at `offset` in a bucket: whole, or in a ring just that rank's slice of them.

    A tensor's pieces come in order.
    """

    name: str
    dtype: str
    shape: tuple[Count, ...]
    first_row: Count
    rows: Count
    offset: Count


class SyncPut(SyncCommand[None]):
    """Delivers one bucket: in `data`, in a ring, or by broadcast."""

    route = "/sync/put"
    pieces: list[Piece]
    number: Count | None = None  # counts from 0, for buckets that are sent without waiting for the last
    transport: Transport = "http"
    slot: Count = 0  # the bucket's index in the ring
    size: Count = 0
    serial: Count | None = None  # counts a ring's buckets from 0, so that one that is announced twice is stored once
    data: memoryview | None = None  # last, so that a client can send it from where it lies


class JoinGroup(Command[None]):
    """Joins a group that a trainer has made with plain torch. It is kept under its name, whatever becomes of syncs."""

    name: str
    rendezvous: Rendezvous


class LeaveGroup(Command[None]):
    """Leaves a group that `JoinGroup` has joined."""

    name: str


class Announced(msgspec.Struct):
    """A tensor that the trainer is about to broadcast."""

    name: str
    dtype: str
    shape: tuple[Count, ...]


class SyncReceive(SyncCommand[None]):
    """Receives tensors that a joined group's trainer broadcasts one by one or, if `flattened`, as one run of bytes."""

    group: str
    tensors: list[Announced]
    flattened: bool = False


class SyncHold(SyncCommand[bool]):
    """Keeps a sync alive and answers when it ends or after a while. Dropping the connection aborts the sync."""

    route = "/sync/hold"
    reply = bool


class SyncPrepare(SyncCommand[str]):
    """Does every part of a commit that can be refused, so that replicas commit all or none.

    It answers with a digest of the values that have come.
    """

    route = "/sync/prepare"
    reply = str
    checksums: dict[str, int] | None = None
    in_flight: InFlight | None = None  # in place of the one that the sync began with


class SyncCommit(SyncCommand[SyncReport]):
    """Makes the tensors that have come the live weights."""

    route = "/sync/commit"
    reply = SyncReport
    checksums: dict[str, int] | None = None
    in_flight: InFlight | None = None  # in place of the one that the sync began with


class SyncAbort(SyncCommand[str | None]):
    """Aborts a sync. It answers with the cause, if the engine had already aborted the sync by itself."""

    route = "/sync/abort"
    reply = str | None
    cause: Annotated[str, msgspec.Meta(max_length=MAX_CAUSE_LENGTH)] | None = None  # why the sender gave up


class LoadFromDisk(NewVersion[SyncReport | None], kw_only=True):
    """Runs a sync from a checkpoint on the engine's host."""

    route = "/sync/from_disk"
    reply = SyncReport | None
    folder: Folder
    commit: bool = True  # if false, the sync stays open under `sync_id`, and there is no report


class Snapshot(NewVersion[SyncReport | None], kw_only=True):
    """Runs a sync that gives a named policy the weights now served, and by default their version."""

    route = "/snapshot"
    reply = SyncReport | None
    commit: bool = True  # as in `LoadFromDisk`

    def __post_init__(self) -> None:
        if self.policy is None:
            raise InvalidRequest("policy must name the snapshot")


class DropPolicy(Command[None]):
    """Frees a named policy. Its unfinished samples end with an error."""

    route = "/drop_policy"
    policy: PolicyName
