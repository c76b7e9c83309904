"""The sender's end of each transport: buckets to fill, and a way to hand one over."""

import logging
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import Any, Protocol

import torch
from torch import Tensor

from rollout.protocol.commands import Command, SyncConnect, SyncOpened, SyncPut
from rollout.protocol.errors import SyncError
from rollout.protocol.results import Transport
from rollout.weights.broadcast import host_group
from rollout.weights.ring import SLOTS, map_ring

_HTTP_BUCKET_BYTES = 8 << 20
_TRIAL_SECONDS = 10.0  # how long `auto` lets a broadcast group form before it settles for http

log = logging.getLogger("rollout")


class Caller(Protocol):
    @property
    def host(self) -> str: ...

    def submit(self, command: Command) -> Future[Any]: ...


def wait_for_all(futures: list[Future[Any]]) -> None:
    """Raises the first failure as soon as there is one."""
    for future in wait(futures, return_when=FIRST_EXCEPTION).done:
        future.result()


def _wait_until_written(buckets: Tensor) -> None:
    """Streams of different processes are ordered through the host: a bucket is announced only once it is full."""
    if buckets.is_cuda:
        torch.cuda.current_stream(buckets.device).synchronize()


class Link:
    """Sends buckets in the bodies of commands. The other transports send only their descriptions that way."""

    transport: Transport = "http"
    id: str | None = None

    def __init__(self, caller: Caller, opened: SyncOpened) -> None:
        self.buckets: Tensor = torch.empty(SLOTS, min(opened.bucket_bytes, _HTTP_BUCKET_BYTES), dtype=torch.uint8)
        self._caller = caller

    def send(self, put: SyncPut) -> list[Future[Any]]:
        """The slot may be filled again when all these futures are done."""
        _wait_until_written(self.buckets)
        put.transport = self.transport
        if self.transport == "http":
            put.data = self.buckets[put.slot, : put.size].numpy().data
        return [self._caller.submit(put)]

    def close(self) -> None:
        pass


class RingLink(Link):
    transport = "ipc"

    def __init__(self, caller: Caller, opened: SyncOpened) -> None:
        connected = caller.submit(SyncConnect(sync_id=opened.sync_id)).result()
        self.buckets, *self._other_ranks = map(map_ring, connected.rings)
        self._caller, self.id = caller, connected.link_id

    def send(self, put: SyncPut) -> list[Future[Any]]:
        for buckets in self._other_ranks:
            buckets[put.slot, : put.size] = self.buckets[put.slot, : put.size]
            _wait_until_written(buckets)
        return super().send(put)


class BroadcastLink(Link):
    transport = "broadcast"

    def __init__(self, caller: Caller, opened: SyncOpened, device: torch.device, patience: float | None) -> None:
        device = device if opened.device == "cuda" else torch.device("cpu")
        self._group, rendezvous = host_group(caller.host, opened.tp_size, device, opened.bucket_bytes, opened.timeout)
        connecting = caller.submit(SyncConnect(sync_id=opened.sync_id, rendezvous=rendezvous))
        try:
            if device.type == "cpu" and not wait([connecting, self._group.joined], patience, FIRST_EXCEPTION).done:
                raise SyncError(f"The broadcast group did not form in {patience:g} s")
            wait_for_all([connecting, self._group.joined])
        except BaseException:
            self.close()
            raise
        self._caller, self.id, self.buckets = caller, connecting.result().link_id, self._group.buckets

    def send(self, put: SyncPut) -> list[Future[Any]]:
        return [*super().send(put), self._group.transfer(put.slot, put.size)]

    def close(self) -> None:
        self._group.close()


class Links:
    """A sender's link, kept from one sync to the next for as long as the engine keeps its end."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._link: Link | None = None
        self._chosen_by_auto = False

    def get(self, transport: str, opened: SyncOpened, device: torch.device) -> Link:
        link = self._link
        suits = link and (link.transport == transport or (transport == "auto" and self._chosen_by_auto))
        if link and suits and link.id in (None, opened.link_id):
            return link
        self.close()
        self._link, self._chosen_by_auto = self._open(transport, opened, device), transport == "auto"
        return self._link

    def close(self) -> None:
        link, self._link = self._link, None
        if link:
            link.close()

    def _open(self, transport: str, opened: SyncOpened, device: torch.device) -> Link:
        for candidate in ("ipc", "broadcast") if transport == "auto" else (transport,):
            try:
                if candidate == "ipc":
                    return RingLink(self._caller, opened)
                if candidate == "broadcast":
                    return BroadcastLink(self._caller, opened, device, _TRIAL_SECONDS if transport == "auto" else None)
            except SyncError as error:
                if transport != "auto":
                    raise
                log.log(
                    logging.INFO if candidate == "ipc" else logging.WARNING, "Not syncing by %s: %s", candidate, error
                )
        return Link(self._caller, opened)
