"""The least time in which this machine could do a workload, with each prompt computed and read once."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from rollout.bench.workloads import Episode
from rollout.kernels.cpu import peaks
from rollout.kernels.memory import arena_bytes
from rollout.models.base import Model
from rollout.models.config import ModelConfig
from rollout.models.decoder import model_of
from rollout.models.sharding import shard_of

_FLOPS_PER_STATE_VALUE = 6  # a token reads it with a key, updates it, and reads it with a query


@dataclass(frozen=True)
class Machine:
    """The measured peaks of a device: floating-point operations a second, and memory bandwidth."""

    flops: float
    bytes_per_second: float


def best_seconds(job: Callable[[], object], repeats: int = 7) -> float:
    """Returns the shortest time that `job` takes in several runs, with any work that it queues on a GPU."""
    best = math.inf
    for _ in range(repeats):
        started = time.perf_counter()
        job()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        best = min(best, time.perf_counter() - started)
    return best


def measure_machine(device: str, dtype: torch.dtype, num_threads: int) -> Machine:
    """Times a job that is bound by arithmetic in `dtype`, and one that is bound by memory."""
    if device == "cpu":
        multiply, num_operations = peaks.arithmetic(num_threads, dtype)
        read, num_bytes = peaks.reading(num_threads)
        return Machine(num_operations / best_seconds(multiply), num_bytes / best_seconds(read))
    square = torch.randn(8192, 8192, dtype=dtype, device=device)
    large = torch.ones(1 << 28, device=device)
    flops = 2 * len(square) ** 3 / best_seconds(lambda: square @ square)
    return Machine(flops, large.nbytes / best_seconds(large.sum))


class _ParameterCounts(NamedTuple):
    """The parameters that a step multiplies by, in three kinds. An embedding is only looked up, so it is in none."""

    dense: int
    routed_experts: int
    lm_head: int


def _count_parameters(model: Model) -> _ParameterCounts:
    layout = model.layout
    sizes = {name: math.prod(spec.shape) for name, spec in layout.places.items()}
    routed_experts = sum(sizes[name] for name in layout.routed_experts)
    embeddings = {name for name in sizes if name == model.embedding_name or "embed_tokens" in name}
    dense = sum(size for name, size in sizes.items() if name not in {*embeddings, model.head_name}) - routed_experts
    return _ParameterCounts(dense, routed_experts, lm_head=model.config.vocab_size * model.config.hidden_size)


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


class _Load:
    """What a workload asks of a device if all its episodes run at once, with every shared prefix stored once."""

    def __init__(self, episodes: list[Episode], window: int = 0) -> None:
        """It counts the keys of a layer with this sliding window, or with full attention."""

        def num_steps(episode: Episode) -> int:
            return sum(turn.output_length - 1 for turn in episode)  # a turn's first token comes from its prefill

        longest_first = sorted(episodes, key=num_steps, reverse=True)
        self._window = window or math.inf
        self.prefill_tokens = 0
        self.prefill_keys = 0.0  # that those tokens attend to, in all
        self.prefill_outputs = 0
        # For each decode step: its rows, the keys that they attend to, and the distinct ones among those.
        self.rows, self.keys, self.cached_tokens = np.zeros((3, num_steps(longest_first[0])))

        prompts: dict[tuple[int, ...], np.ndarray] = {}
        for episode in longest_first:  # so a shared prefix is charged to the episode that needs it for longest
            prompt = tuple(episode[0].input_ids)
            shared = len(prompt)
            if prompt not in prompts:
                ids = np.array(prompt)
                shared = max((_common_length(ids, other) for other in prompts.values()), default=0)
                prompts[prompt] = ids
            self._add(episode, shared)

    def _add(self, episode: Episode, shared: int) -> None:
        step = 0
        length = 0
        num_computed = shared
        for input_ids, output_length in episode:
            length += len(input_ids)
            self.prefill_tokens += length - num_computed
            self.prefill_keys += self._keys_up_to(length) - self._keys_up_to(num_computed)
            self.prefill_outputs += length > num_computed
            steps = slice(step, step + output_length - 1)
            keys = length + np.arange(1, output_length)
            self.rows[steps] += 1
            self.keys[steps] += np.minimum(keys, self._window)
            self.cached_tokens[steps] += np.minimum(keys - shared, self._window)
            step = steps.stop
            length += output_length
            num_computed = length - 1

    def _keys_up_to(self, length: int) -> float:
        """Returns the keys that a sequence's first tokens attend to, in all."""
        within = min(length, self._window)
        return within * length - within**2 / 2


def least_seconds_of_episodes(
    episodes: list[Episode], config: ModelConfig, machine: Machine, weight_itemsize: int, kv_itemsize: int
) -> float:
    """Returns the time of one prefill and a decode step for each later position, each bound by arithmetic or memory."""
    model = model_of(config, shard_of(config, 0, 1))
    dense, routed_experts, lm_head = _count_parameters(model)
    active_fraction = config.moe.routing.top_k / config.moe.routing.num_experts if config.moe else 1
    active = dense + active_fraction * routed_experts  # the parameters before the head that one token meets

    load = _Load(episodes)  # in the arrays below, the prefill is the first step
    rows = np.append(load.prefill_tokens, load.rows)
    outputs = np.append(load.prefill_outputs, load.rows)
    flops = 2 * active * rows + 2 * lm_head * outputs
    used_fraction = 1 - (1 - active_fraction) ** rows  # of the experts, if routing is even
    bytes_moved = (dense + lm_head + routed_experts * used_fraction) * weight_itemsize

    specs = [layer.attention for layer in config.layers if layer.attention]
    loads = {window: _Load(episodes, window) for window in {spec.sliding_window for spec in specs}}
    for spec in specs:
        seen = loads[spec.sliding_window]
        flops += 2 * spec.num_heads * (spec.head_dim + spec.v_head_dim) * np.append(seen.prefill_keys, seen.keys)
        bytes_moved += spec.kv_width * kv_itemsize * np.append(0, seen.cached_tokens)

    # A decode reads and writes its whole recurrent state.
    state_bytes = model.own_state_bytes + arena_bytes(list(model.states.values()))
    bytes_moved += 2 * state_bytes * np.append(0, load.rows)
    flops += _FLOPS_PER_STATE_VALUE * sum(math.prod(shape) for shape, _ in model.states.values()) * rows
    return float(np.maximum(flops / machine.flops, bytes_moved / machine.bytes_per_second).sum())


def best_rate(
    episodes: list[Episode], config: ModelConfig, machine: Machine, weight_itemsize: int, kv_itemsize: int
) -> float:
    """Returns the output tokens a second that go with `least_seconds_of_episodes`."""
    num_tokens = sum(turn.output_length for episode in episodes for turn in episode)
    return num_tokens / least_seconds_of_episodes(episodes, config, machine, weight_itemsize, kv_itemsize)
