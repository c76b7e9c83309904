"""One replica, as a `Channel`."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable
from pathlib import Path
from typing import Any

from rollout.frontend.checkpoint_loader import load_first, load_from_disk
from rollout.frontend.launcher import HostTenant
from rollout.frontend.observer import Observer
from rollout.frontend.request_manager import RequestManager
from rollout.frontend.sync_coordinator import SyncCoordinator
from rollout.frontend.tokenizer import Tokenizer
from rollout.frontend.worker_client import WorkerClient
from rollout.protocol import commands, sync_commands, worker
from rollout.protocol.commands import Command, ReplyT
from rollout.protocol.errors import RolloutError, StartupError
from rollout.protocol.options import EngineOptions
from rollout.protocol.outputs import ModelInfo, ReplicaStatus
from rollout.utils.net import host_and_port
from rollout.weights.lora import check_adapter_size

log = logging.getLogger("rollout")


class Frontend:
    """Takes the commands of one replica, and hands each to its owner.

    It owns the workers, the request manager and the sync coordinator. All run on one event loop: a session's in an
    embedded engine, or else the server's.
    """

    def __init__(self, options: EngineOptions, workers: WorkerClient, tokenizer: Tokenizer | None) -> None:
        self.ended = workers.ended
        self.host = host_and_port(options.dist_init_addr)[0] if options.dist_init_addr else "127.0.0.1"
        self._workers = workers
        self._schema = workers.ready[0].schema
        self._requests = RequestManager(workers, tokenizer)
        self._syncs = SyncCoordinator(workers)

    @classmethod
    async def start(
        cls,
        options: EngineOptions,
        folder: Path,
        tenant: HostTenant,
        loading_tokenizer: Awaitable[Tokenizer | None],
        observer: Observer,
    ) -> "Frontend":
        """Starts the workers and loads their first weights."""
        workers = WorkerClient(options, folder, tenant, observer)
        try:
            # The tokenizer is shielded because other replicas wait for it too.
            tokenizer, _ = await asyncio.gather(asyncio.shield(loading_tokenizer), workers.wait_until_ready())
            frontend = cls(options, workers, tokenizer)
            if options.initial_weights != "none":
                await load_first(workers, frontend._syncs, random=options.initial_weights == "random")
        except RolloutError as error:
            await workers.close(str(error))
            raise StartupError(str(error)) from error.__cause__
        except BaseException:
            await workers.close()
            raise
        _log_ready(workers.ready[0].info)
        return frontend

    @property
    def epoch(self) -> int:
        return self._syncs.epoch

    @property
    def unfinished_samples(self) -> int:
        return self._requests.unfinished_samples

    def generate(self, command: commands.Generate) -> AsyncGenerator[commands.Started | commands.Progress]:
        return self._requests.generate(command)

    async def call(self, command: Command[ReplyT]) -> ReplyT:
        reply: ReplyT = await self._hand_to_owner(command)
        return reply

    async def close(self) -> None:
        await self._workers.close()

    async def _hand_to_owner(self, command: Command[Any]) -> Any:
        match command:
            # The frontend itself
            case commands.GetHealth():
                return [self._health()]
            case sync_commands.GetSchema():
                return self._schema

            # The request manager
            case commands.Prepare():
                return await self._requests.prepare(command.generate)
            case commands.Abort():
                return await self._requests.abort(command.request_ids)

            # The engine core
            case commands.GetStatus():
                return await self._workers.ask_core(worker.GetStatus())
            case commands.Pause():
                return await self._suspend(worker.Pause())
            case commands.Resume():
                return await self._workers.ask_core(worker.Resume())
            case commands.Sleep():
                return await self._suspend(worker.Sleep(command.discard_weights))
            case commands.Wake():
                return await self._workers.ask_core(worker.Wake(command.weights_only))
            case commands.FlushCache():
                return await self._workers.ask_core(worker.FlushCache())

            # The sync coordinator
            case sync_commands.SyncBegin():
                check_adapter_size(self._schema, command.adapter)
                return await self._syncs.begin(command)
            case sync_commands.SyncStage():
                return await self._syncs.stage(command)
            case sync_commands.SyncConnect():
                return await self._syncs.connect(command)
            case sync_commands.SyncPut():
                return await self._syncs.put(command)
            case sync_commands.JoinGroup():
                return await self._syncs.set_group(command.name, command.rendezvous)
            case sync_commands.LeaveGroup():
                return await self._syncs.set_group(command.name, None)
            case sync_commands.SyncReceive():
                return await self._syncs.receive(command)
            case sync_commands.SyncHold():
                return await self._syncs.hold(command.sync_id)
            case sync_commands.SyncPrepare():
                return await self._syncs.prepare(command)
            case sync_commands.SyncCommit():
                return await self._syncs.commit(command)
            case sync_commands.SyncAbort():
                return await self._syncs.abort(command.sync_id, command.cause)
            case sync_commands.LoadFromDisk():
                return await load_from_disk(self._workers, self._syncs, command)
            case sync_commands.Snapshot():
                return await self._syncs.snapshot(command)
            case sync_commands.DropPolicy():
                return await self._syncs.drop_policy(command.policy)
        raise TypeError(f"{type(command).__name__} is not a command for `call`")

    async def _suspend(self, message: worker.Pause | worker.Sleep) -> None:
        """Stops the engine core's steps, and gives streams all that it has drawn."""
        await self._workers.ask_core(message)
        self._requests.flush_streams()

    def _health(self) -> ReplicaStatus:
        error = str(self.ended.result()) if self.ended.done() else None
        return ReplicaStatus("Replica 0", "down" if error else "serving", None, error, self._workers.health())


def _log_ready(info: ModelInfo) -> None:
    log.info(
        "%s is ready on %s in %s, computing in %s: max_model_len %d, kv_cache_tokens %d, staging %s",
        info.model,
        info.device,
        info.dtype,
        info.compute_dtype,
        info.max_model_len,
        info.kv_cache_tokens,
        info.staging,
    )
    if info.implementation == "transformers":
        log.warning("%s runs through transformers' modelling code, which is slower than a native family", info.model)
    else:
        log.info("%s runs natively, as %s", info.model, info.implementation)
