"""How a rank's memory is divided, decided before any of it is taken."""

from dataclasses import dataclass

import torch

from rollout.kernels.interface import PAGE_TOKENS, Ops
from rollout.kernels.memory import Block, arena_bytes
from rollout.models.config import ModelConfig
from rollout.models.decoder import activation_widths
from rollout.models.sharding import Shard, layout_of
from rollout.protocol.errors import StartupError
from rollout.protocol.options import EngineOptions
from rollout.scheduler.scheduler import Limits
from rollout.weights.ring import SLOTS
from rollout.weights.store import weight_blocks

_STEP_TOKENS = {"cpu": 512, "cuda": 8192}
_BUCKET_BYTES = {"cpu": 8 << 20, "cuda": 128 << 20}
_KV_SHARE = 0.25  # of what is free after the weights; the rest is for a co-located trainer
_STAGING_SHARE = 0.5  # by default both copies of the weights must fit in this much of the free memory


@dataclass(frozen=True)
class MemoryPlan:
    limits: Limits
    staging: bool
    bucket_bytes: int


def working_blocks(config: ModelConfig, shard: Shard, ops: Ops, limits: Limits) -> dict[str, Block]:
    """Everything but weights and KV that grows with the model or the batch."""
    blocks: dict[str, Block] = {
        name: ((limits.step_tokens, ops.row_stride(width)), ops.activation_dtype)
        for name, width in activation_widths(config, shard).items()
    }
    blocks["logits"] = ((limits.max_running, ops.row_stride(config.vocab_size)), torch.float32)
    blocks["seen"] = ((limits.max_running, config.vocab_size), torch.uint8)
    return blocks


def kv_block(config: ModelConfig, shard: Shard, ops: Ops, pages: int) -> Block:
    return (len(config.windows), pages, ops.page_values(shard.heads)), ops.activation_dtype


def _gigabytes(count: float) -> str:
    return f"{count / 1e9:.2f} GB"


def plan_memory(options: EngineOptions, config: ModelConfig, shard: Shard, ops: Ops, free: int) -> MemoryPlan:
    length = options.max_model_len or config.max_positions
    if length > config.max_positions:
        raise StartupError(f"max_model_len={length} is more than the model's {config.max_positions} positions")
    if options.max_model_len and options.kv_cache_tokens and options.kv_cache_tokens < length:
        raise StartupError(f"kv_cache_tokens={options.kv_cache_tokens} cannot hold a sample of max_model_len={length}")

    step_tokens = max(_STEP_TOKENS[ops.device.type], options.max_running)
    bucket_bytes = _BUCKET_BYTES[ops.device.type]
    weights = arena_bytes(weight_blocks(layout_of(config, shard), ops))
    blocks = working_blocks(config, shard, ops, Limits(PAGE_TOKENS, 0, length, options.max_running, step_tokens))
    working = arena_bytes(list(blocks.values())) + SLOTS * bucket_bytes
    page_bytes = arena_bytes([kv_block(config, shard, ops, 1)])

    least_tokens = options.kv_cache_tokens or options.max_model_len or min(length, 1024)
    least_kv = (least_tokens // PAGE_TOKENS + 2) * page_bytes
    second_copy_fits = 2 * weights <= min(_STAGING_SHARE * free, free - working - least_kv)
    staging = second_copy_fits if options.staging == "auto" else options.staging
    spare = free - weights * (1 + staging) - working
    if spare < least_kv:
        copies = "two copies of the weights" if staging else "weights"
        raise StartupError(
            f"Each rank needs {_gigabytes(free - spare + least_kv)} but has {_gigabytes(free)} free on {ops.device}: "
            f"{_gigabytes(weights * (1 + staging))} for {copies}, {_gigabytes(least_kv)} for {least_tokens} tokens of "
            f"KV and {_gigabytes(working)} to work in. Use more ranks, a narrower dtype or a smaller cache"
        )
    by_default = min(int(_KV_SHARE * spare) // page_bytes * PAGE_TOKENS, options.max_running * length)
    tokens = options.kv_cache_tokens or max(least_tokens, by_default)
    pages = -(-tokens // PAGE_TOKENS) + 1  # one more, so that the longest sample can still copy a page
    limits = Limits(PAGE_TOKENS, pages, min(length, tokens), options.max_running, step_tokens)
    return MemoryPlan(limits, staging, bucket_bytes)
