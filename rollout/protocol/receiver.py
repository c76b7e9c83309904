"""Messages from the frontend to each rank's weight receiver, and the replies to them."""

from typing import Literal

import msgspec

from rollout.protocol.outputs import Transport
from rollout.protocol.sync_commands import Announced, HostRing, Piece, Rendezvous, Ring
from rollout.protocol.worker import Message

NUM_BUCKETS = 3  # that a transport fills in turn
HTTP_BUCKET_BYTES = 8 << 20  # the most that our client sends in one request


class Connect(Message[Ring | None]):
    """Replaces the rank's link: with a broadcast group given a rendezvous, and otherwise with a ring."""

    rendezvous: Rendezvous | None

    @property
    def transport(self) -> Transport:
        return "broadcast" if self.rendezvous else "ipc"


class Put(Message[None]):
    """Stores one bucket. The bytes of an `http` bucket are in `ring`, or else follow as a second frame."""

    pieces: list[Piece]
    transport: Transport | Literal["disk"]
    slot: int  # the bucket's index in its ring or broadcast group
    size: int
    ring: HostRing | None = None  # where a bucket from disk or from the frontend is
    serial: int | None = None  # as in `SyncPut`


class SetGroup(Message[None]):
    """Joins or leaves an external group, which is one that a trainer has made with plain torch."""

    name: str
    rendezvous: Rendezvous | None  # None leaves the group


class Receive(Message[None]):
    """Stores whole tensors that the trainer of an external group is about to broadcast."""

    group: str
    tensors: list[Announced]
    flattened: bool


class FindAdapter(Message[dict[str, int]]):
    """Asks for the LoRA rank, by weight, of a folder's adapter. It comes before a sync from disk begins."""

    folder: str | None  # by default the model's own
    alone: bool = False  # the reply is empty unless the adapter can be read without its base


class OpenedFolder(msgspec.Struct):
    """The ring into which a checkpoint will be read, and what each of its buckets will hold."""

    ring: HostRing
    buckets: list[tuple[list[Piece], int]]  # each with its size
    warnings: list[str]  # about what is left out


class OpenFolder(Message[OpenedFolder]):
    """Opens a checkpoint. It goes to the one rank that reads for its host."""

    folder: str | None  # by default the model's own
    adapter_alone: bool = False


class Read(Message[None]):
    """Reads one bucket of the open checkpoint into the ring."""

    bucket: int  # its place in `OpenedFolder.buckets`


class Randomise(Message[None]):
    """Fills the sync with random weights."""


class Received(msgspec.Struct):
    """What a rank has got in a sync."""

    checksums: dict[str, tuple[int, int]]  # by name: the first logical index of this rank's shard, and its sum
    bytes: int
    used_ring: bool = False  # the frontend does not see the buckets that are announced straight to the rank


class FinishTransfer(Message[Received]):
    """Ends the transfer, and checks that the sync is complete. It is the first phase of a commit."""

    partial: bool


class AbortTransfer(Message[None]):
    """Stops receiving, for good: once this is answered nothing more of the sync is written."""


ReceiverMessage = (
    Connect | Put | SetGroup | Receive | FindAdapter | OpenFolder | Read | Randomise | FinishTransfer | AbortTransfer
)
