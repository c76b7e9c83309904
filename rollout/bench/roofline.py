"""The least time in which this machine could do a workload, with each prompt computed and read once."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from rollout.bench.workloads import Work
from rollout.kernels.cpu import peaks
from rollout.models.config import ModelConfig
from rollout.models.sharding import EMBEDDING, HEAD, layout_of, shard_of


@dataclass(frozen=True)
class Machine:
    flops: float
    bytes_per_second: float


def best_seconds(job: Callable[[], object], repeats: int = 7) -> float:
    def timed() -> float:
        started = time.perf_counter()
        job()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() - started

    return min(timed() for _ in range(repeats))


def measure_machine(device: str, dtype: torch.dtype, threads: int) -> Machine:
    if device == "cpu":
        jobs = [peaks.arithmetic(threads), peaks.reading(threads)]
    else:
        square, large = torch.randn(8192, 8192, dtype=dtype, device=device), torch.ones(1 << 28, device=device)
        jobs = [(lambda: square @ square, 2 * len(square) ** 3), (large.sum, large.nbytes)]
    return Machine(*(amount / best_seconds(job) for job, amount in jobs))


def least_seconds(work: Work, config: ModelConfig, machine: Machine, weight_bytes: int, kv_bytes: int) -> float:
    """Prefill, then a step for each output position, each bound by arithmetic or by memory, whichever is slower."""
    places = layout_of(config, shard_of(config, 0, 1)).places
    body = sum(math.prod(place.shape) for name, place in places.items() if name not in (EMBEDDING, HEAD))
    head, layers, heads = config.vocab_size * config.hidden_size, len(config.windows), config.heads
    attention_flops, token_bytes = 4 * layers * heads.query * heads.size, 2 * layers * heads.kv * heads.size * kv_bytes

    def bound(flops: float, cached_tokens: int) -> float:
        moved = (body + head) * weight_bytes + cached_tokens * token_bytes
        return max(flops / machine.flops, moved / machine.bytes_per_second)

    prompts = {tuple(prompt) for prompt, _ in work}
    seconds = bound(sum(2 * body * len(p) + attention_flops * len(p) ** 2 / 2 + 2 * head for p in prompts), 0)
    for position in range(1, max(length for _, length in work)):
        live = [tuple(prompt) for prompt, length in work if length > position]
        flops = sum(2 * (body + head) + attention_flops * (len(prompt) + position) for prompt in live)
        seconds += bound(flops, sum(map(len, set(live))) + len(live) * position)
    return seconds
