"""Takes a sync's bytes on threads of its own, so generation goes on meanwhile."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec
import torch
import zmq.asyncio

from rollout.protocol.commands import Ring
from rollout.protocol.errors import SyncError
from rollout.protocol.ranks import (
    Connect,
    Drop,
    Finish,
    Put,
    RankSettings,
    Read,
    Received,
    ReceiverMessage,
    open_socket,
)
from rollout.weights.broadcast import BroadcastGroup, join_trainer
from rollout.weights.checkpoint import Checkpoint
from rollout.weights.ring import SLOTS, OwnedRing
from rollout.weights.store import Transaction, WeightStore
from rollout.worker.pulse import Pulse


class Receiver:
    def __init__(
        self, settings: RankSettings, store: WeightStore, device: torch.device, bucket_bytes: int, pulse: Pulse
    ) -> None:
        self._settings, self._store, self._device, self._pulse = settings, store, device, pulse
        self._bucket_bytes = bucket_bytes
        self._link: OwnedRing | BroadcastGroup | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        # One thread, so that pieces are written in order.
        self._writer = ThreadPoolExecutor(1, "rollout-writer", self._take_own_stream)
        threading.Thread(target=lambda: asyncio.run(self._serve()), name="rollout-receiver", daemon=True).start()

    def _take_own_stream(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
            torch.cuda.set_stream(torch.cuda.Stream(self._device))

    async def _serve(self) -> None:
        with self._pulse.fatal_errors():
            name = f"weights-{self._settings.rank}"
            inbox = open_socket(zmq.asyncio.Context(), self._settings.sockets, name, inbox=True)
            decoder = msgspec.msgpack.Decoder(ReceiverMessage)
            while True:
                header, *data = await inbox.recv_multipart(copy=False)
                message = decoder.decode(header.buffer)
                if isinstance(message, Drop):
                    await self._drop()
                    self._pulse.reply(message.call)
                else:
                    task = asyncio.create_task(self._answer(message, data))
                    self._tasks.add(task)
                    task.add_done_callback(self._tasks.discard)

    async def _answer(self, message: Connect | Put | Read | Finish, data: list[zmq.Frame]) -> None:
        result: Any = SyncError("The sync was aborted")
        try:
            match message:
                case Connect():
                    result = await self._connect(message)
                case Put():
                    await self._put(message, data)
                    result = None
                case Read():
                    await self._read(Path(message.folder))
                    result = None
                case Finish():
                    result = await self._write(lambda sync: Received(sync.finish(message.partial), sync.bytes))
        except Exception as error:
            result = error
        finally:
            self._pulse.reply(message.call, result)

    async def _write(self, job: Callable[[Transaction], Any]) -> Any:
        transaction = self._store.transaction
        assert transaction

        def run() -> Any:
            with self._pulse.doing("writing weights"):
                try:
                    return job(transaction)
                finally:
                    if self._device.type == "cuda":  # no write may land after an abort or a commit
                        torch.cuda.current_stream().synchronize()

        return await asyncio.wrap_future(self._writer.submit(run))

    async def _connect(self, message: Connect) -> Ring | None:
        self._close_link()
        if message.rendezvous is None:
            self._link = OwnedRing(self._bucket_bytes, self._device)
            return self._link.address
        rank, options = self._settings.rank, self._settings.options
        self._link = join_trainer(
            message.rendezvous, rank, options.tp_size, self._device, self._bucket_bytes, options.timeout
        )
        await asyncio.wrap_future(self._link.joined)
        return None

    async def _put(self, message: Put, data: list[zmq.Frame]) -> None:
        link = self._link
        if message.transport == "http":
            bucket = torch.frombuffer(data[0].buffer, dtype=torch.uint8)
        elif not link or isinstance(link, OwnedRing) != (message.transport == "ipc"):
            raise SyncError(f"No {message.transport} link is connected")
        elif message.slot >= SLOTS or message.size > self._bucket_bytes:
            raise SyncError(f"slot must be below {SLOTS}, and size at most {self._bucket_bytes}")
        else:
            bucket = link.buckets[message.slot, : message.size]
            if isinstance(link, BroadcastGroup):
                await asyncio.wrap_future(link.transfer(message.slot, message.size))
        await self._write(lambda transaction: transaction.write_bucket(message.pieces, bucket))

    async def _read(self, folder: Path) -> None:
        chunks = await self._write(lambda transaction: Checkpoint(folder).load(transaction))
        while await self._write(lambda _: next(chunks, "end")) is None:
            pass

    async def _drop(self) -> None:
        await asyncio.sleep(0)  # a task that is cancelled before it starts would never answer
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.wrap_future(self._writer.submit(int))
        self._close_link()  # a trainer that wakes up late can then reach only memory that nobody reads

    def _close_link(self) -> None:
        link, self._link = self._link, None
        if link:
            link.close()
