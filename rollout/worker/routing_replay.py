"""Keeps the MoE router's choices for `return_routed_experts`, so that a trainer can replay them."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollout.kernels.batch import to_host
from rollout.models.config import MoEConfig
from rollout.protocol.outputs import RoutedExperts
from rollout.protocol.step import DRAW, StepPlan
from rollout.scheduler.config import SchedulerConfig


class _PendingRoutes(NamedTuple):
    """What a launched step leaves to be read. An address is a token's index in the cache, counted over all pages."""

    topk_ids: Tensor  # [rows, MoE layers * top_k], on the host
    addresses: np.ndarray  # of the rows
    early_page_copies: list[tuple[int, int]]
    page_copies: list[tuple[int, int]]
    outputs: np.ndarray  # those that report their own row's experts
    rows: np.ndarray  # of those outputs
    prompts: dict[int, np.ndarray]  # for a sample's first output, the addresses of its whole prompt


class RoutingReplay:
    """Owns a host copy of the `topk_ids` of every cached token. Only rank 0's model runner has one.

    They are kept by the pages of cache group 0, so a sequence that shares a prefix has them too.
    """

    def __init__(self, moe: MoEConfig, limits: SchedulerConfig, topk_ids: Tensor, page_factor: int = 1) -> None:
        """`topk_ids` is the buffer in which a step leaves them, [rows, MoE layers * top_k].

        The page table that it will be given has page numbers times `page_factor`.
        """
        self._page_factor = page_factor
        self._num_layers = len(moe.layers)
        self._top_k = moe.routing.top_k
        self._page_tokens = limits.page_tokens
        self._topk_ids = topk_ids
        self._id_bytes: Literal[1, 2] = 1 if moe.routing.num_experts <= 256 else 2
        self._dtype = torch.uint8 if self._id_bytes == 1 else torch.int16
        num_pages = limits.pages + limits.index_pages
        self._pages = np.zeros((num_pages, limits.page_tokens, topk_ids.shape[1]), f"u{self._id_bytes}")
        self._by_address = self._pages.reshape(-1, topk_ids.shape[1])
        self._prompt_lengths = np.zeros(limits.max_running, np.int32)  # by slot, or 0 if it does not want its experts

    def copy_out(self, step: StepPlan, page_table: np.ndarray) -> Callable[[], dict[int, RoutedExperts]]:
        """Queues a copy of a step's `topk_ids` behind that step, and does not wait.

        Returns a function that gives the experts by output. Call it once the step has ended, before any later step's.
        """
        for sequence in step.new_sequences:
            self._prompt_lengths[sequence.slot] = sequence.prompt_length if sequence.params.return_routed_experts else 0
        topk_ids = to_host(self._topk_ids[: len(step.tokens)].to(self._dtype))  # narrowed first, for a smaller copy

        # The addresses are looked up now, because the next step changes the page table.
        addresses = self._addresses(page_table, step.slots, step.positions)
        prompt_lengths = self._prompt_lengths[step.slots[step.output_sources]]
        outputs = ((prompt_lengths > 0) & (step.forced == DRAW)).nonzero()[0]
        rows = step.output_sources[outputs]
        is_first = step.positions[rows] + 1 == prompt_lengths[outputs]
        prompts = {
            index: self._addresses(page_table, step.slots[row], np.arange(prompt_lengths[index]))
            for index, row in zip(outputs[is_first].tolist(), rows[is_first], strict=True)
        }
        copies = (step.early_page_copies, step.page_copies)
        return partial(self._read, _PendingRoutes(topk_ids, addresses, *copies, outputs, rows, prompts))

    def _read(self, pending: _PendingRoutes) -> dict[int, RoutedExperts]:
        topk_ids = pending.topk_ids.numpy()
        self._copy_pages(pending.early_page_copies)
        self._by_address[pending.addresses] = topk_ids
        self._copy_pages(pending.page_copies)

        layout = (self._num_layers, self._top_k, self._id_bytes)
        data = bytearray(topk_ids[pending.rows])
        size = self._num_layers * self._top_k * self._id_bytes
        routes = {
            index: RoutedExperts(*layout, data[start : start + size])
            for index, start in zip(pending.outputs.tolist(), range(0, len(data), size), strict=True)
        }
        for index, addresses in pending.prompts.items():
            routes[index] = RoutedExperts(*layout, self._gather(addresses))
        return routes

    def _copy_pages(self, copies: list[tuple[int, int]]) -> None:
        for source, target in copies:
            self._pages[target] = self._pages[source]

    def _gather(self, addresses: np.ndarray) -> bytearray:
        """Returns the experts of these tokens. A prompt's are megabytes, so they are copied only once."""
        data = bytearray(len(addresses) * self._by_address[0].nbytes)
        rows = np.frombuffer(data, self._pages.dtype).reshape(len(addresses), -1)
        self._by_address.take(addresses, axis=0, out=rows, mode="clip")  # the default mode goes through a buffer
        return data

    def _addresses(self, page_table: np.ndarray, slots: np.ndarray, positions: np.ndarray) -> np.ndarray:
        indices, offsets = np.divmod(positions, self._page_tokens)
        addresses: np.ndarray = page_table[slots, indices] // self._page_factor * self._page_tokens + offsets
        return addresses
