"""A checkpoint's way into the ranks: one rank on each host reads it once, in order, and all take their slices."""

import asyncio
import logging
import sys
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from tqdm import tqdm

from rollout.frontend.sync_coordinator import SyncCoordinator
from rollout.frontend.worker_client import WorkerClient
from rollout.protocol.errors import SyncError
from rollout.protocol.outputs import SyncReport
from rollout.protocol.receiver import NUM_BUCKETS, FindAdapter, OpenedFolder, OpenFolder, Put, Randomise, Read
from rollout.protocol.sync_commands import LoadFromDisk, SyncBegin, SyncCommit
from rollout.protocol.worker import Message
from rollout.utils.aio import may_go_unread
from rollout.weights.lora import check_adapter_size

log = logging.getLogger("rollout")

R = TypeVar("R")


async def load_from_disk(workers: WorkerClient, syncs: SyncCoordinator, command: LoadFromDisk) -> SyncReport | None:
    """Replaces the weights with those in a folder, as one sync. A named policy takes a plain LoRA without its base."""
    lone_ranks = await _find_lora_ranks(workers, command.folder, alone=True) if command.policy else {}
    lora_ranks = lone_ranks or await _find_lora_ranks(workers, command.folder)
    is_alone = bool(lone_ranks)
    opened = await syncs.begin(command.to_begin(adapter=lora_ranks, partial=is_alone, stages_later=is_alone))
    async with syncs.working_on(opened.sync_id) as sync:
        sync.transport = "disk"
        await _load_checkpoint(workers, OpenFolder(command.folder, is_alone))
    if not command.commit:
        return None
    return await syncs.commit(SyncCommit(sync_id=opened.sync_id))


async def load_first(workers: WorkerClient, syncs: SyncCoordinator, random: bool) -> None:
    """Gives the ranks version 0: the model's own checkpoint, or random values."""
    lora_ranks = {} if random else await _find_lora_ranks(workers, None)
    opened = await syncs.begin(SyncBegin(version=0, epoch=0, adapter=lora_ranks), is_first=True)
    async with syncs.working_on(opened.sync_id):
        if random:
            await workers.ask_receivers(Randomise())
        else:
            await _load_checkpoint(workers, OpenFolder(None))
    await syncs.commit(SyncCommit(sync_id=opened.sync_id))


async def _ask_reader(workers: WorkerClient, reader: int, message: Message[R]) -> R:
    """Asks a rank for something that reads its disk. The watchdog does not see such a wait, so it has a deadline."""
    timeout = workers.ready[0].info.timeout
    try:
        return await asyncio.wait_for(workers.ask_receiver(reader, message), timeout)
    except TimeoutError:
        raise SyncError(f"Rank {reader}'s disk has not answered for {timeout:g} s") from None


async def _find_lora_ranks(workers: WorkerClient, folder: str | None, alone: bool = False) -> dict[str, int]:
    """Returns the LoRA rank, by weight, of the adapter in a folder. It is empty if there is none."""
    lora_ranks = await _ask_reader(workers, 0, FindAdapter(folder, alone))
    check_adapter_size(workers.ready[0].schema, lora_ranks)
    return lora_ranks


async def _load_checkpoint(workers: WorkerClient, opening: OpenFolder) -> None:
    """Fills the open sync from a folder that every host has."""
    ranks_by_host: dict[str, list[int]] = {}
    for ready in workers.ready:
        ranks_by_host.setdefault(ready.host, []).append(ready.rank)
    hosts = list(ranks_by_host.values())

    folders = await asyncio.gather(*(_ask_reader(workers, ranks[0], opening) for ranks in hosts))
    for warning in folders[0].warnings:
        log.warning("%s", warning)
    total = sum(size for _, size in folders[0].buckets)
    interval = 0.2 if sys.stderr.isatty() else 5
    with tqdm(desc="Loading weights", total=total, unit="B", unit_scale=True, delay=2, mininterval=interval) as bar:
        loads = [
            asyncio.create_task(_load_host(workers, ranks, opened, lambda size: bar.update(size / len(hosts))))
            for ranks, opened in zip(hosts, folders, strict=True)
        ]
        try:
            await asyncio.gather(*loads)
        finally:
            for load in loads:
                load.cancel()


async def _load_host(
    workers: WorkerClient, ranks: list[int], opened: OpenedFolder, on_bytes_read: Callable[[int], object]
) -> None:
    """Has a host's first rank read each bucket into its ring, while all its ranks write out the earlier ones."""
    writes: deque[asyncio.Future[list[None]]] = deque()
    for number, (pieces, size) in enumerate(opened.buckets):
        if len(writes) == NUM_BUCKETS:  # the ring is full
            await writes.popleft()
        await _ask_reader(workers, ranks[0], Read(number))
        put = Put(pieces, "disk", number % NUM_BUCKETS, size, opened.ring)
        write = asyncio.gather(*(workers.ask_receiver(rank, put) for rank in ranks))
        may_go_unread(write)
        writes.append(write)
        on_bytes_read(size)
    await asyncio.gather(*writes)
