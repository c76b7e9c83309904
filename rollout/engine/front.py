"""An engine behind the two calls that every interface is built on: `call` and `generate`."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from typing import Any

from rollout.engine.generations import Generations
from rollout.engine.ranks import Ranks
from rollout.engine.sources import folder_of, load_text
from rollout.engine.syncs import Syncs
from rollout.engine.text import Text
from rollout.protocol import commands
from rollout.protocol.errors import StartupError
from rollout.protocol.options import EngineOptions
from rollout.protocol.ranks import Control, Ready
from rollout.protocol.results import Status

log = logging.getLogger("rollout")

_CONTROLS: dict[type, Any] = {
    commands.Pause: "pause",
    commands.Resume: "resume",
    commands.FlushCache: "flush",
}


class Front:
    host = "127.0.0.1"

    def __init__(self, ranks: Ranks, ready: Ready, text: Text | None) -> None:
        self.info, self.ended = ready.info, ranks.ended
        self._ranks = ranks
        self._generations = Generations(ranks, ready, text)
        self._syncs = Syncs(ranks, ready)

    @classmethod
    async def start(cls, options: EngineOptions) -> "Front":
        if options.dp_size > 1:
            raise StartupError("dp_size above 1 is not supported. Start one engine for each replica")
        folder = await asyncio.to_thread(folder_of, options.model)
        if not (folder / "config.json").is_file():
            raise StartupError(f"{options.model} has no config.json")
        ranks = Ranks(options, folder)
        try:
            text, ready = await asyncio.gather(asyncio.to_thread(load_text, options, folder), ranks.wait_until_ready())
        except BaseException:
            await ranks.close()
            raise
        info = ready.info
        log.info(
            "%s is ready on %s in %s: max_model_len %d, kv_cache_tokens %d, staging %s",
            *(info.model, info.device, info.dtype, info.max_model_len, info.kv_cache_tokens, info.staging),
        )
        return cls(ranks, ready, text)

    def generate(self, command: commands.Generate) -> AsyncGenerator[commands.Started | commands.Progress]:
        return self._generations.run(command)

    async def call(self, command: commands.Command) -> Any:
        match command:
            case commands.GetStatus():
                return await self._ranks.ask_loop(Control("status"), Status)
            case commands.Abort():
                return await self._generations.abort(command.request_ids)
            case commands.Sleep():
                return await self._ranks.ask_loop(Control("sleep_discarding" if command.discard_weights else "sleep"))
            case commands.Wake():
                return await self._ranks.ask_loop(Control("wake_weights" if command.weights_only else "wake"))
            case commands.SyncBegin():
                return await self._syncs.begin(command)
            case commands.SyncConnect():
                return await self._syncs.connect(command)
            case commands.SyncPut():
                return await self._syncs.put(command)
            case commands.SyncHold():
                return await self._syncs.hold(command.sync_id)
            case commands.SyncCommit():
                return await self._syncs.commit(command)
            case commands.SyncAbort():
                return await self._syncs.abort(command.sync_id)
            case commands.LoadFromDisk():
                return await self._syncs.load_from_disk(command)
        return await self._ranks.ask_loop(Control(_CONTROLS[type(command)]))

    async def close(self) -> None:
        await self._ranks.close()
