"""The `broadcast` transport: one group of a trainer, as rank 0, and every engine rank."""

import queue
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from rollout.protocol.commands import Rendezvous
from rollout.protocol.errors import SyncError
from rollout.weights.groups import device_id, interface_towards, join_group
from rollout.weights.ring import SLOTS

_POLL_SECONDS = 1e-4


class BroadcastGroup:
    """A collective cannot be cancelled, so the group lives on a thread that can be abandoned, with its own buckets."""

    def __init__(
        self,
        open_store: Callable[[], dist.Store],
        rank: int,
        size: int,
        address: str,
        device: torch.device,
        bucket_bytes: int,
        timeout: float,
    ) -> None:
        self.buckets = torch.empty(SLOTS, bucket_bytes, dtype=torch.uint8, device=device)
        self._role = f"Engine rank {rank - 1}" if rank else "The trainer"
        self._timeout, self._closed = timeout, False
        self._group: Any = None
        self._jobs: queue.SimpleQueue[tuple[str, Callable[[], None], Future[None]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="rollout-broadcast", daemon=True)
        self._thread.start()

        def join() -> None:
            if device.type == "cuda":
                torch.cuda.set_device(device)
                torch.cuda.set_stream(torch.cuda.Stream(device))  # or NCCL would wait for the model, and it for NCCL
            self._group = join_group(open_store(), rank, size, device, address, timeout)
            self._broadcast(0, 1)  # NCCL connects at the first collective

        self.joined = self._submit("join the broadcast group", join)

    def transfer(self, slot: int, size: int) -> Future[None]:
        """Sends or receives the first `size` bytes of a bucket."""
        return self._submit("broadcast a bucket", lambda: self._broadcast(slot, size))

    def close(self) -> None:
        self._closed = True
        self._jobs.put(None)
        self._thread.join(0.2)  # enough for an idle group, which must not be mid-teardown when Python exits

    def _broadcast(self, slot: int, size: int) -> None:
        work = self._group.broadcast([self.buckets[slot, :size]], dist.BroadcastOptions())
        deadline = time.monotonic() + self._timeout
        while self.buckets.is_cuda and not work.is_completed():  # NCCL's kernel spins until it is aborted
            if self._closed or time.monotonic() > deadline:
                raise TimeoutError("the broadcast timed out or was abandoned")
            time.sleep(_POLL_SECONDS)
        work.wait(timedelta(seconds=self._timeout))

    def _submit(self, purpose: str, job: Callable[[], None]) -> Future[None]:
        future: Future[None] = Future()
        future.set_running_or_notify_cancel()
        self._jobs.put((purpose, job, future))
        return future

    def _serve(self) -> None:
        failure: SyncError | None = None
        while entry := self._jobs.get():
            purpose, job, future = entry
            try:
                if not failure:
                    job()
            except Exception as error:
                failure = SyncError(
                    f"{self._role} could not {purpose}: {str(error).splitlines()[0]}. Check that the other side "
                    "is alive and that both can reach each other's ports, or use transport='http'"
                )
            future.set_exception(failure) if failure else future.set_result(None)
        if self._group and self.buckets.is_cuda:
            self._group.abort()  # a graceful shutdown would wait for the other side
        self._group = None


def host_group(
    engine_host: str, engine_ranks: int, device: torch.device, bucket_bytes: int, timeout: float
) -> tuple[BroadcastGroup, Rendezvous]:
    """The trainer's end. Its store listens only on the interface that leads to the engine."""
    address = interface_towards(engine_host)
    listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    port, limit = listener.getsockname()[1], timedelta(seconds=timeout)
    store = dist.TCPStore(
        address, port, is_master=True, timeout=limit, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    group = BroadcastGroup(lambda: store, 0, engine_ranks + 1, address, device, bucket_bytes, timeout)
    return group, Rendezvous(address, port, "nccl" if device.type == "cuda" else "gloo", device_id(device))


def join_trainer(
    rendezvous: Rendezvous, rank: int, ranks: int, device: torch.device, bucket_bytes: int, timeout: float
) -> BroadcastGroup:
    """An engine rank's end."""
    if rendezvous.backend == "gloo":
        device = torch.device("cpu")
    elif device.type != "cuda":
        raise SyncError("The engine runs on CPU, so it cannot join an NCCL group. Use gloo")
    elif rendezvous.device_id == device_id(device):
        raise SyncError(f"The trainer shares a GPU with engine rank {rank}, which NCCL refuses. Use transport='ipc'")
    try:
        address = interface_towards(rendezvous.host)
    except OSError as error:
        raise SyncError(f"Engine rank {rank} has no route to the trainer at {rendezvous.host}: {error}") from error

    def open_store() -> dist.Store:
        return dist.TCPStore(rendezvous.host, rendezvous.port, timeout=timedelta(seconds=timeout))

    return BroadcastGroup(open_store, rank + 1, ranks + 1, address, device, bucket_bytes, timeout)
