"""Takes a sync's bytes on threads of its own, so that generation goes on meanwhile."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import msgspec
import torch
import zmq.asyncio

from rollout.kernels.streams import new_stream, take_own_stream, take_stream, wait_for_stream
from rollout.protocol.errors import SyncError
from rollout.protocol.receiver import (
    AbortTransfer,
    Connect,
    FindAdapter,
    FinishTransfer,
    OpenFolder,
    Put,
    Randomise,
    Read,
    Receive,
    Received,
    ReceiverMessage,
    SetGroup,
)
from rollout.protocol.sync_commands import Ring
from rollout.protocol.worker import WorkerSettings
from rollout.sync.checkpoint.served_model import ServedModel
from rollout.sync.transport.base import ReceiverContext, Result, TransportReceiver
from rollout.sync.transport.broadcast import BroadcastReceiver
from rollout.sync.transport.disk import DiskReceiver
from rollout.sync.transport.external_group import ExternalGroupReceiver
from rollout.sync.transport.http import HttpReceiver
from rollout.sync.transport.ipc import IpcReceiver
from rollout.utils.zmq_endpoints import address_of
from rollout.weights.store import WeightStore
from rollout.weights.transaction import Transaction
from rollout.worker.frontend_link import FrontendLink


class WeightReceiver:
    """Routes the frontend's sync messages to the transports, and runs their writes into the open transaction.

    It owns two threads. The receiver thread runs an event loop, with a task for each message. The writer thread
    stores their pieces in the order in which they came. An `ipc` link has a third, which stores the buckets that the
    trainer announces to it; a lock keeps the two writers apart. The sync itself is begun, committed and aborted by
    the thread that runs the model.
    """

    def __init__(
        self,
        settings: WorkerSettings,
        model: ServedModel,
        store: WeightStore,
        device: torch.device,
        bucket_bytes: int,
        frontend_link: FrontendLink,
    ) -> None:
        self._store = store
        self._device = device
        self._frontend_link = frontend_link

        self._write_lock = threading.Lock()
        self._write_stream = new_stream(device)  # for whichever thread holds that lock
        context = ReceiverContext(
            rank=settings.rank,
            device=device,
            bucket_bytes=bucket_bytes,
            timeout=settings.options.timeout,
            write=self._write,
            write_here=self._write_here,
            socket_folder=settings.endpoints.folder,
        )
        self._disk = DiskReceiver(context, settings.folder, model, store)
        self._external_groups = ExternalGroupReceiver(context)
        self._links: dict[str, TransportReceiver[Put]] = {  # at most one is connected at a time
            "ipc": IpcReceiver(context),
            "broadcast": BroadcastReceiver(context),
        }
        self._transports = {**self._links, "http": HttpReceiver(context), "disk": self._disk}

        self._inbox = settings.endpoints.inbox(zmq.asyncio.Context(), f"weights-{settings.rank}")
        self.address = address_of(self._inbox)
        self._tasks: set[asyncio.Task[None]] = set()
        self._writer = ThreadPoolExecutor(1, "rollout-writer")
        threading.Thread(target=lambda: asyncio.run(self._serve()), name="rollout-receiver", daemon=True).start()

    async def _serve(self) -> None:
        with self._frontend_link.fatal_errors():
            take_own_stream(self._device)  # or each broadcast's buffer would wait for the model's steps
            decoder = msgspec.msgpack.Decoder(ReceiverMessage)
            while True:
                header, *frames = await self._inbox.recv_multipart(copy=False)
                message = decoder.decode(header.buffer)
                if isinstance(message, AbortTransfer):  # no later message is read until this is done
                    await self._abort()
                    self._frontend_link.reply(message.call)
                else:
                    body = frames[0].buffer if frames else None
                    task = asyncio.create_task(self._answer(message, body))
                    self._tasks.add(task)
                    task.add_done_callback(self._tasks.discard)

    async def _answer(self, message: ReceiverMessage, body: memoryview | None) -> None:
        reply: object = SyncError("The sync was aborted")  # what is left if this task is cancelled
        try:
            reply = await self._route(message, body)
        except Exception as error:
            reply = error
        finally:
            self._frontend_link.reply(message.call, reply)

    async def _route(self, message: ReceiverMessage, body: memoryview | None) -> object:
        """Carries out a message, and returns its reply."""
        match message:
            case Connect():
                return await self._connect(message)
            case Put():
                await self._transports[message.transport].receive(message, body)
            case SetGroup():
                await self._external_groups.set_group(message.name, message.rendezvous)
            case Receive():
                await self._external_groups.receive(message, body)
            case FindAdapter():
                return await self._disk.find_adapter(message.folder, message.alone)
            case OpenFolder():
                return await self._disk.open_folder(message.folder, message.adapter_alone)
            case Read():
                await self._disk.read(message.bucket)
            case Randomise():
                await self._disk.load_random()
            case FinishTransfer():
                return await self._prepare(message.partial)
        return None

    async def _write(self, job: Callable[[Transaction], Result]) -> Result:
        """Runs `job` with the open transaction, on the writer thread."""
        return await asyncio.wrap_future(self._writer.submit(self._write_here, job))

    def _write_here(self, job: Callable[[Transaction], Result]) -> Result:
        """Runs `job` with the open transaction, on the calling thread."""
        with self._write_lock, self._frontend_link.heartbeat.doing("writing weights"):
            transaction = self._store.transaction
            if transaction is None or transaction.is_prepared:
                raise SyncError("No sync is taking tensors")
            take_stream(self._write_stream)
            try:
                return job(transaction)
            finally:
                wait_for_stream(self._device)  # no write may land after an abort or a commit

    async def _connect(self, message: Connect) -> Ring | None:
        self._close_links()
        return await self._links[message.transport].connect(message.rendezvous)

    async def _prepare(self, is_partial: bool) -> Received:
        self._disk.close()

        def prepare(transaction: Transaction) -> Received:
            return Received(transaction.prepare(is_partial), transaction.bytes, transaction.used_ring)

        return await self._write(prepare)

    async def _abort(self) -> None:
        """Returns once nothing more of the sync can be written."""
        await asyncio.sleep(0)  # a task that is cancelled before it starts would never answer
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._close_links()  # a trainer that wakes up late can then reach only memory that nobody reads
        await asyncio.wrap_future(self._writer.submit(self._wait_for_running_write))
        self._disk.close()

    def _wait_for_running_write(self) -> None:
        with self._write_lock:
            pass

    def _close_links(self) -> None:
        for link in self._links.values():
            link.close()
