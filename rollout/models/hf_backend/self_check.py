"""Finds the fastest way to run a model that agrees with its plain forward pass, on stand-in weights.

Each ValueError says why the model cannot run, in words that complete "This model cannot run: ...".
"""

import logging
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollout.kernels.batch import PAGE_TOKENS, Batch, HostBatch
from rollout.kernels.reference import ReferenceOps
from rollout.kernels.specs import AttentionSpec
from rollout.models.hf_backend.attention import PagedAttention
from rollout.models.hf_backend.matrix import Matrix, Product
from rollout.models.hf_backend.meta_model import ParamRef, build_meta_model, param_refs
from rollout.models.hf_backend.probe import find_plain_weights, find_structure, ordinary_tokens
from rollout.models.hf_backend.stand_ins import put_stand_ins
from rollout.models.hf_backend.step_runner import Step, StepRunner
from rollout.models.hf_backend.tensor_parallel import Split, plan_splits
from rollout.models.hf_backend.trace import Batching, Strategy, Structure, Trace
from rollout.models.sharding import Shard
from rollout.protocol.step import NO_STATE
from rollout.sync.checkpoint.skeleton import has_language_model

log = logging.getLogger(__name__)

_TOLERANCE = 2e-4  # of the largest value
_SHORT = 9  # tokens, in all samples but the long one
_FORK = 5  # the tokens that a sample shares with its fork
_MAX_CHECKED_WINDOW = 128
_WINDOW_FIELDS = re.compile("window|chunk|topk$|budget|compress")
_FIRST, _TINY, _FORKED, _LONG = range(4)  # the samples


class _Run(NamedTuple):
    sample: int
    start: int
    stop: int
    source: int
    target: int


def _schedule(length: int) -> list[list[_Run]]:
    """Returns steps with prefill in chunks, decode beside samples of other lengths, and a fork from a saved state."""
    saved = 4
    last = length - 2
    return [
        [_Run(_FIRST, 0, _FORK, NO_STATE, saved), _Run(_TINY, 0, 1, NO_STATE, 1), _Run(_LONG, 0, _FORK, NO_STATE, 3)],
        [_Run(_LONG, _FORK, _FORK + 1, 3, 3), _Run(_TINY, 1, 2, 1, 1), _Run(_FIRST, _FORK, _FORK + 1, saved, 0)],
        [_Run(_FIRST, 6, 7, 0, 0), _Run(_FORKED, _FORK, 7, saved, 2), _Run(_LONG, _FORK + 1, last, 3, 3)],
        [_Run(_FORKED, 7, 8, 2, 2), _Run(_FIRST, 7, 8, 0, 0), _Run(_LONG, last, last + 1, 3, 3)],
        [_Run(_FIRST, 8, 9, 0, 0), _Run(_FORKED, 8, 9, 2, 2), _Run(_LONG, last + 1, length, 3, 3)],
    ]


def _agree(actual: Tensor, expected: Tensor) -> bool:
    return actual.shape == expected.shape and bool((actual - expected).abs().max() <= _TOLERANCE * expected.abs().max())


class _Samples:
    """The tokens that a strategy is checked on, and the logits of the model's plain forward pass over them."""

    def __init__(self, model: Any, max_positions: int, has_special_tokens: bool) -> None:
        config = model.config.get_text_config(decoder=True)
        sizes = [size for name, size in config.to_dict().items() if _WINDOW_FIELDS.search(name) and type(size) is int]
        window = max([_SHORT, *(size for size in sizes if size <= _MAX_CHECKED_WINDOW)])
        self.length = min(_FORK + window + 4, max_positions)  # so that one run is longer than every window
        self.token_ids = ordinary_tokens(model.config, (4, self.length))
        self.token_ids[_FORKED, :_FORK] = self.token_ids[_FIRST, :_FORK]
        if has_special_tokens:  # which may be sampled, and from which some models count positions
            for position, name in ((2, "eos_token_id"), (4, "pad_token_id")):
                token = getattr(config, name, None)
                if type(token) is int and 0 <= token < config.vocab_size:
                    self.token_ids[_LONG, position] = token
        short_logits = model(input_ids=self.token_ids[:_LONG, :_SHORT], use_cache=False).logits
        long_logits = model(input_ids=self.token_ids[_LONG:], use_cache=False).logits
        self.logits = [*short_logits, *long_logits]
        if not all(logits.isfinite().all() for logits in self.logits):
            raise ValueError("it overflows on stand-in weights, so it cannot be checked")


def _reference_attention(specs: Sequence[AttentionSpec], length: int) -> PagedAttention:
    """Returns attention in plain torch, with pages of its own for each sample."""
    ops = ReferenceOps(torch.device("cpu"), torch.float32, torch.float32)
    max_tokens = length + 2 * _SHORT
    num_pages = -(-length // PAGE_TOKENS)
    batch = Batch.empty(ops.device, max_tokens, max_running=4, max_pages=num_pages)
    batch.page_table.copy_(torch.arange(4 * num_pages).view(4, -1))
    layers = [(spec, torch.zeros(4 * num_pages, ops.page_values(spec))) for spec in specs]
    width = max((spec.qkv_width for spec in specs), default=0)
    return PagedAttention(ops, batch, layers, *torch.zeros(2, max_tokens, width))


def _check_step(runner: StepRunner, attention: PagedAttention, samples: _Samples, runs: list[_Run]) -> None:
    """Runs one step, and raises unless it gives the logits of the plain forward pass."""
    counts = [run.stop - run.start for run in runs]
    slots = np.repeat([run.sample for run in runs], counts).astype(np.int32)
    positions = np.concatenate([np.arange(run.start, run.stop, dtype=np.int32) for run in runs])
    first_rows = np.cumsum(counts) - counts
    run_table = np.column_stack([first_rows, counts, [run.source for run in runs], [run.target for run in runs]])
    page_table = attention.batch.page_table
    attention.batch.load(HostBatch(positions, slots, page_table.numpy()))
    if any(run.sample == _FORKED and run.start == _FORK for run in runs):
        for _, kv_cache in attention.layers:
            kv_cache[page_table[_FORKED]] = kv_cache[page_table[_FIRST]]

    # A chunk of prefill may need no logits, and a long one's would take long.
    outputs = (((positions > 0) & (positions < 2 * _SHORT)) | (positions > samples.length - 5)).nonzero()[0]
    expected = torch.stack([samples.logits[slots[row]][positions[row]] for row in outputs])
    logits = torch.full_like(expected, torch.nan)
    runner.run(Step(samples.token_ids[slots, positions], positions, run_table, outputs, attention, logits))
    if not _agree(logits, expected):
        raise ValueError("it is not causal: its logits for a token change with the tokens that follow")


def _checked(model: Any, structure: Structure, strategy: Strategy, samples: _Samples) -> Trace:
    """Returns the trace of a strategy, or raises whatever goes wrong with it."""
    attention = _reference_attention(Trace(structure, strategy).attention_specs, samples.length)
    with closing(StepRunner(model, structure, strategy)) as runner:
        if strategy.batching is Batching.ANY_LENGTH:
            # Samples of all lengths will share a cache, so its length must not matter, however large it is.
            runner.length_offset = structure.max_positions - samples.length
        for runs in _schedule(samples.length):
            _check_step(runner, attention, samples, runs)
    if strategy.batching is Batching.PACKED:
        return Trace(structure, strategy)
    short_bytes = runner.states.num_bytes(_TINY)
    long_bytes = runner.states.num_bytes(_LONG)
    return Trace(
        structure, strategy, max(1, long_bytes), max(0, -(-(long_bytes - short_bytes) // (samples.length - 2)))
    )


def _cached_strategies(structure: Structure) -> Iterator[Strategy]:
    """Yields the strategies that use the model's cache, from the fastest to the slowest."""
    if structure.paged.is_all:
        for is_token_by_token in (False, True):
            yield Strategy(Batching.ANY_LENGTH, True, True, is_token_by_token)
    for is_paged in (True, False) if structure.paged.specs else (False,):
        for gives_positions in (True, False):
            yield Strategy(Batching.SAME_LENGTH, is_paged, gives_positions)
    for is_token_by_token in (False, True):
        for gives_positions in (False, True):  # Reformer fails on positions, but only in a long first run
            yield Strategy(Batching.ALONE, False, gives_positions, is_token_by_token)


def _fastest(model: Any, structure: Structure) -> Trace:
    def attempt(strategy: Strategy) -> Trace | None:
        try:
            return _checked(model, structure, strategy, samples)
        except Exception as error:  # of any kind, since a strategy calls the model in ways that it may not expect
            log.debug("%s fails its check: %r", strategy, error)
            return None

    samples = _Samples(model, structure.max_positions, has_special_tokens=True)
    trace = next(filter(None, map(attempt, _cached_strategies(structure))), None)
    if trace is None:
        samples = _Samples(model, structure.max_positions, has_special_tokens=False)
        return _checked(model, structure, Strategy(Batching.RECOMPUTE), samples)
    if trace.strategy.batching is Batching.ANY_LENGTH and structure.paged.specs:
        return attempt(Strategy(Batching.PACKED, is_paged=True, gives_positions=True)) or trace
    return trace


def _check_splits(model: Any, refs: list[ParamRef], plain_weights: frozenset[str], splits: dict[str, Split]) -> None:
    """Checks that a rank, given its part of each product of the whole model, goes on to its part of the next input."""
    products: dict[str, deque[tuple[Tensor, Tensor]]] = defaultdict(deque)

    def record(name: str, project: Product, x: Tensor, *expert_ids: Tensor) -> Tensor:
        output = project(x, *expert_ids)
        products[name].append((x.clone(), output.clone()))
        return output

    def replay(name: str, _: Product, x: Tensor, *expert_ids: Tensor) -> Tensor:
        whole_input, output = products[name].popleft()
        split = splits.get(name)
        if split and split.is_visible and split.is_by_outputs:
            output = output[:, split.kept]
        elif split and split.is_visible:
            whole_input = whole_input[:, split.kept]
        if not _agree(x, whole_input):
            raise ValueError(f"its base_model_tp_plan gives a rank another input to {name} than the whole model has")
        return output

    for wrapper, rank_splits in ((record, {}), (replay, splits)):
        put_stand_ins(refs, plain_weights, rank_splits)
        for ref in refs:
            matrix = ref.table[ref.attribute]
            if isinstance(matrix, Matrix):
                matrix.project = partial(wrapper, ref.name, matrix.project)
        try:
            model(input_ids=ordinary_tokens(model.config, (1, _SHORT)), use_cache=False)
        except RuntimeError as error:
            raise ValueError(f"its code cannot work on a rank's part of its heads ({error})") from error


@torch.no_grad()
def trace_model(config: Any, stated_positions: int, tp_size: int) -> Trace:
    """Returns how each of `tp_size` ranks runs a model, or raises an error that says why they cannot."""
    if not has_language_model(config) and not config.auto_map:
        raise ValueError("it is an encoder, or transformers' auto classes have no language model for it")
    model = build_meta_model(config)
    originals = list(param_refs(model))
    plain_weights = find_plain_weights(model, originals)
    if tp_size > 1:
        splits = plan_splits(model, originals, plain_weights, Shard(tp_size - 1, tp_size))
        _check_splits(model, originals, plain_weights, splits)
        put_stand_ins(originals, plain_weights, splits)
    return _fastest(model, find_structure(model, plain_weights, stated_positions))
