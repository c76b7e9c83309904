"""Messages between the front and its ranks, and the sockets that carry them."""

from typing import Any, Literal

import msgspec
import zmq

from rollout.protocol.commands import InFlight, Piece, Rendezvous, Schema
from rollout.protocol.errors import Failure
from rollout.protocol.options import EngineOptions
from rollout.protocol.params import SamplingParams
from rollout.protocol.results import ModelInfo, SampleDelta, Transport

HEARTBEAT_SECONDS = 0.25


class RankSettings(msgspec.Struct):
    options: EngineOptions
    folder: str  # holds the model's config
    rank: int
    parent_pid: int
    sockets: str  # a folder private to the user


def open_socket(context: Any, folder: str, name: str, *, inbox: bool) -> Any:
    """The receiving or a sending end of a mailbox. Sending never blocks."""
    socket = context.socket(zmq.PULL if inbox else zmq.PUSH)
    socket.hwm, socket.linger, socket.reconnect_ivl = 0, 0, 20
    (socket.bind if inbox else socket.connect)(f"ipc://{folder}/{name}")
    return socket


class Message(msgspec.Struct, tag=True, kw_only=True):
    call: int = 0  # the number that the reply will carry


# To rank 0's step loop


class Request(msgspec.Struct, array_like=True):
    """Samples of one prompt, numbered from `first_id`."""

    first_id: int
    prompt_ids: list[int]
    params: SamplingParams
    seeds: list[int]
    stop_ids: set[int]
    streamed: bool


class Submit(Message):
    requests: list[Request]
    refuse_if_asleep: bool


class Cancel(Message):
    sample_ids: list[int]


class Control(Message):
    action: Literal["pause", "resume", "sleep", "sleep_discarding", "wake_weights", "wake", "flush", "status"]


class SteerSync(Message):
    action: Literal["halt", "release", "abort"]  # `halt` stops steps until as many `release`s have come


class OpenSync(Message):
    in_flight: InFlight
    partial: bool


class CommitSync(Message):
    version: int | None


class Committed(msgspec.Struct):
    version: int
    staged: bool
    stall_seconds: float


LoopMessage = Submit | Cancel | Control | OpenSync | SteerSync | CommitSync


# To each rank's weight receiver


class Connect(Message):
    rendezvous: Rendezvous | None


class Put(Message):
    """The bytes of an `http` bucket follow as a second frame."""

    pieces: list[Piece]
    transport: Transport
    slot: int
    size: int


class Read(Message):
    folder: str


class Finish(Message):
    partial: bool


class Received(msgspec.Struct):
    """The reply to `Finish`. Checksums are by name: the first logical index of this rank's shard, and its sum."""

    checksums: dict[str, tuple[int, int]]
    bytes: int


class Drop(Message):
    """Stops receiving, for good: once this is answered nothing more of the sync is written."""


ReceiverMessage = Connect | Put | Read | Finish | Drop


# To the front


class Heartbeat(msgspec.Struct, tag=True):
    rank: int
    activities: dict[str, int]  # what the rank is doing, each with a number that changes while it advances


class Ready(msgspec.Struct, tag=True):
    rank: int
    info: ModelInfo
    schema: Schema
    eos_ids: list[int]
    bucket_bytes: int


class Fatal(msgspec.Struct, tag=True):
    rank: int
    failure: Failure


class Reply(msgspec.Struct, tag=True):
    call: int
    value: Any = None
    failure: Failure | None = None


class Outputs(msgspec.Struct, tag=True):
    deltas: list[SampleDelta]  # `index` is the sample's id


FrontMessage = Heartbeat | Ready | Fatal | Reply | Outputs
