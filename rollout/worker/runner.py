"""Carries out plans on one rank. Every rank runs this same code on the same plans."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from rollout.kernels.interface import Batch, Ops, RowCount
from rollout.kernels.memory import Arena
from rollout.models.config import ModelConfig
from rollout.models.decoder import Decoder, activation_widths
from rollout.models.sharding import Shard
from rollout.protocol.params import SamplingParams
from rollout.protocol.plan import Change, Drawn, Seat, Step
from rollout.scheduler.scheduler import Limits
from rollout.weights.store import Copy, WeightStore
from rollout.worker.memory_plan import kv_block, working_blocks
from rollout.worker.peers import RankGroup
from rollout.worker.sampler import Sampler


def _upload(buffer: Tensor, values: list[int]) -> None:
    buffer[: len(values)] = torch.from_numpy(np.array(values, np.int32))


class Runner:
    def __init__(
        self, config: ModelConfig, shard: Shard, ops: Ops, limits: Limits, store: WeightStore, peers: RankGroup | None
    ) -> None:
        def integers(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=ops.device)

        self.ops, self.store, self._peers = ops, store, peers
        blocks = working_blocks(config, shard, ops, limits) | {"kv": kv_block(config, shard, ops, limits.pages)}
        self._arena = Arena(list(blocks.values()), ops.device)
        buffers = dict(zip(blocks, self._arena.tensors, strict=True))
        self._kv, self._logits = buffers["kv"], buffers["logits"][:, : config.vocab_size]
        self._batch = Batch(
            rows=RowCount(),
            tokens=integers(limits.step_tokens),
            positions=integers(limits.step_tokens),
            slots=integers(limits.step_tokens),
            page_table=integers(limits.max_running, -(-limits.max_model_len // limits.page_tokens)),
            output_rows=RowCount(),
            output_sources=integers(limits.max_running),
        )
        activations = {name: buffers[name][:, :width] for name, width in activation_widths(config, shard).items()}
        cos_sin = config.cos_sin(limits.max_model_len).to(ops.device)
        self._model = Decoder(config, shard, ops, peers, activations, cos_sin)
        self._sampler = Sampler(ops, self._batch.output_rows, self._logits, buffers["seen"])
        self._programs = {copy: self._record(copy) for copy in (store.live, store.staged) if copy}
        self._asleep = False
        self.has_weights = False

    def _record(self, copy: Copy) -> Callable[[], None]:
        def step() -> None:
            self._model.forward(copy.weights, self._batch, self._kv, self._logits)
            self._sampler.draw()

        return self.ops.record(step)

    def warm_up(self) -> None:
        self.step(Step([Seat(0, SamplingParams(), 0, [])], [(0, 0, 0)], [0], [0], [0], [0], [-1]))

    def step(self, step: Step) -> Drawn:
        batch, drawn = self._batch, Drawn()
        for seat in step.seats:
            self._sampler.seat(seat)
        if step.new_pages:
            slots, indices, pages = torch.from_numpy(np.array(step.new_pages, np.int32)).to(self.ops.device).T
            batch.page_table[slots, indices] = pages
        if step.tokens:
            batch.rows.set(len(step.tokens))
            batch.output_rows.set(len(step.output_sources))
            _upload(batch.tokens, step.tokens)
            _upload(batch.positions, step.positions)
            _upload(batch.slots, step.slots)
            _upload(batch.output_sources, step.output_sources)
            self._sampler.prepare(step)
            self._programs[self.store.live]()
            drawn = self._sampler.collect()
        for source, target in step.page_copies:
            self._kv[:, target] = self._kv[:, source]
        return drawn

    def change(self, change: Change) -> None:
        """Returns when all ranks have made the change."""
        match change.action:
            case "sleep" | "sleep_discarding":
                self._asleep, self.has_weights = True, self.has_weights and change.action == "sleep"
                self._arena.release()
            case "wake":
                self._asleep = False
                self.store.restore()
                self._arena.restore()
            case "open_staged" | "open_in_place":
                self.store.open(staged=change.action == "open_staged")
            case "commit":
                self.store.commit()
                self.has_weights = True
            case "abort":
                self.has_weights &= not self.store.abort()
        if self._peers:
            self.has_weights = bool(self._peers.least(self.has_weights))
        if self._asleep and not self.store.transaction:
            self.store.release(keep_weights=self.has_weights)
        if self.ops.device.type == "cuda":
            torch.cuda.synchronize()
