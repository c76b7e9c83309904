"""How a rank's memory is divided, decided before any of it is taken.

By default the KV cache starts at a size that leaves room for a trainer. On a GPU the plan also says how far it may grow
once that room turns out not to be needed, and how many of its pages a sync borrows for the staged weights.
A model's recurrent states are a part of that cache.
"""

import math
from dataclasses import dataclass, replace

import msgspec
import torch

from rollout.kernels.batch import PAGE_TOKENS
from rollout.kernels.memory import Block, arena_bytes
from rollout.kernels.ops import Ops
from rollout.models.base import Model
from rollout.models.config import ModelConfig
from rollout.models.decoder import model_of
from rollout.models.sharding import shard_of, usable_tp_sizes
from rollout.protocol.errors import StartupError
from rollout.protocol.options import EngineOptions
from rollout.protocol.receiver import NUM_BUCKETS
from rollout.scheduler.config import LEAST_STATES, SchedulerConfig
from rollout.weights.layout import weight_blocks
from rollout.worker import distributions
from rollout.worker.cache_costs import CacheCosts
from rollout.worker.cache_growth import CacheGrowth
from rollout.worker.sampler import sampler_blocks

_LEAST_DEFAULT_TOKENS = 1024
_STEP_TOKENS = {"cpu": 512, "cuda": 8192}
_LEAST_STEP_TOKENS = 1024
_WINDOW_STEP_FRACTION = 1 / 8  # of what the weights leave, the most for the window pages that one step fills
_LEAST_MAX_RUNNING = 256  # the default on CPU and on a small GPU
_MOST_MAX_RUNNING = 1024
_LOGITS_FRACTION = 1 / 32  # of what the weights and one sample leave of a GPU, the most for a larger batch's logits
_BUCKET_MEGABYTES = {"cpu": (8, 16), "cuda": (128, 1024)}
_BUCKETS_PER_SYNC = 12  # within those bounds: each costs a round trip, and the first and the last overlap nothing
_BUCKETS_FRACTION = 0.02  # of a GPU, the most that larger buckets take together, since they stay through a sleep
_GPU_FRACTION = 0.9  # how full a GPU gets if no trainer needs room on it
_KV_FRACTION = 0.25  # of what is free after the weights; the rest is for a co-located trainer
_CONTEXT_FRACTION = 0.8  # the default cache grows up to this fraction if it then holds the model's whole context
_STAGING_FRACTION = 0.5  # by default both copies of the weights must fit in this much of the free memory
_GPU_LIBRARY_BYTES = 768 << 20  # for cuBLAS, CUDA graphs, attention's plans and loaded kernels
_NCCL_BYTES = 768 << 20  # for buffers that NCCL makes after the plan, as when a trainer first broadcasts
# A rank's own context and libraries stay below this, and a second process with a model goes above it. NCCL's buffers
# can take as much again.
_ALONE_BELOW_BYTES = 2 << 30
_TRANSFORMERS_WIDTHS = 16  # a layer of transformers' code holds about this many hidden states of a token at once


@dataclass(frozen=True)
class MemoryPlan:
    """The sizes of the KV cache, a step and a bucket, and whether there is room for staged weights."""

    limits: SchedulerConfig
    staging: bool  # at the size that the cache starts with
    bucket_bytes: int
    kv_token_cost: float  # the bytes of a token in one cache group, over those of the weights
    growth: CacheGrowth | None = None  # if the cache may grow


def working_blocks(model: Model, ops: Ops, limits: SchedulerConfig) -> dict[str, Block]:
    """Returns everything but weights and KV that grows with the model or the batch."""
    blocks: dict[str, Block] = {}
    for name, buffer in model.buffers.items():
        num_rows = max(1, buffer.rows_per_token * limits.step_tokens)
        if buffer.dtype:
            blocks[name] = ((num_rows, buffer.width), buffer.dtype)
        else:
            blocks[name] = ((num_rows, ops.row_stride(buffer.width)), ops.activation_dtype)
    sizes = (limits.step_tokens, limits.max_running, limits.max_model_len)
    if workspace_bytes := ops.attention_workspace_bytes(model.attention_specs, *sizes):
        blocks["attention_workspace"] = ((workspace_bytes,), torch.uint8)
    return blocks | sampler_blocks(model, ops, limits.max_running)


def _bucket_bytes(model: Model, ops: Ops, total: int) -> int:
    """Returns a size that does not depend on the free memory, since all replicas of a pool must have the same."""
    num_values = sum(math.prod(spec.shape) for spec in model.layout.places.values())
    num_bytes = num_values * ops.weight_dtype.itemsize // _BUCKETS_PER_SYNC
    if ops.is_cuda:
        num_bytes = min(num_bytes, int(_BUCKETS_FRACTION * total / NUM_BUCKETS))
    least, most = _BUCKET_MEGABYTES[ops.device.type]
    return min(most, max(least, num_bytes >> 20)) << 20


def _default_max_running(config: ModelConfig, ops: Ops, spare: int) -> int:
    if not ops.is_cuda:
        return _LEAST_MAX_RUNNING
    row_bytes = config.vocab_size * torch.float32.itemsize
    max_running = _MOST_MAX_RUNNING
    while max_running > _LEAST_MAX_RUNNING and max_running * row_bytes > _LOGITS_FRACTION * spare:
        max_running //= 2
    return max_running


def _step_tokens(costs: CacheCosts, spare: int) -> int:
    """Returns the size of a step. A long sample keeps all of a step's window pages until that step has run."""
    step_tokens = costs.limits.step_tokens
    token_bytes = len(costs.limits.windows) * costs.page // PAGE_TOKENS
    while step_tokens > _LEAST_STEP_TOKENS and step_tokens * token_bytes > _WINDOW_STEP_FRACTION * max(0, spare):
        step_tokens //= 2
    return step_tokens


def _reserved_bytes(config: ModelConfig, ops: Ops, limits: SchedulerConfig) -> int:
    """Estimates what a GPU rank allocates outside its arenas. A step that cannot get it would end the engine."""
    if not ops.is_cuda:
        return 0
    reserved = _GPU_LIBRARY_BYTES
    reserved += distributions.reserved_bytes(config.vocab_size, limits.max_running)
    reserved += sum(rope.rotary_dim for rope in config.ropes) * limits.max_model_len * torch.float32.itemsize
    reserved += limits.num_groups * limits.max_running * limits.max_model_len // PAGE_TOKENS * torch.int32.itemsize
    if not config.is_native:
        reserved += limits.step_tokens * _TRANSFORMERS_WIDTHS * config.hidden_size * ops.activation_dtype.itemsize
    return reserved


def _gigabytes(count: float) -> str:
    return f"{count / 1e9:.2f} GB"


class MemoryNeeds:
    """The least that the largest of `tp_size` ranks takes, in bytes. It comes from the config alone.

    The buckets follow `device_bytes`, the size of the device, and the default batch follows the `free` bytes on it.
    """

    def __init__(
        self, options: EngineOptions, config: ModelConfig, ops: Ops, tp_size: int, free: int = 0, device_bytes: int = 0
    ) -> None:
        model = model_of(config, shard_of(config, tp_size - 1, tp_size))
        self.device_bytes = device_bytes
        self.weights = arena_bytes(weight_blocks(model.layout, ops))  # of one copy
        self.num_copies = 2 if options.staging is True else 1

        max_model_len = options.max_model_len or config.max_positions
        usual_step = _STEP_TOKENS[ops.device.type]
        limits = SchedulerConfig(
            page_tokens=PAGE_TOKENS,
            pages=0,  # `plan_memory` decides
            max_model_len=max_model_len,
            max_running=_LEAST_MAX_RUNNING,
            step_tokens=min(usual_step, model.max_step_tokens or usual_step),
            restart_length=config.rope.short_positions,
            cache_salt=config.rope.cache_salt,
        )
        costs = CacheCosts.of(model, ops, limits)
        beside_one_sample = free - self.weights - costs.limits.pages_for(max_model_len) * costs.page
        max_running = options.max_running or _default_max_running(config, ops, beside_one_sample)
        step_tokens = max(_step_tokens(costs, free - self.weights), max_running)
        self.limits = replace(costs.limits, max_running=max_running, step_tokens=step_tokens)
        self.costs = replace(costs, limits=self.limits)

        self.kv_tokens = options.kv_cache_tokens or options.max_model_len or min(max_model_len, _LEAST_DEFAULT_TOKENS)
        if options.kv_cache_tokens:
            self.kv_pages = costs.pages_of(self.kv_tokens)
        else:
            self.kv_pages = self.limits.pages_for(self.kv_tokens)
        self.kv = self.kv_pages * costs.page + LEAST_STATES * costs.up_to(self.kv_tokens).state

        self.bucket = _bucket_bytes(model, ops, device_bytes)
        self.buffers = arena_bytes(list(working_blocks(model, ops, self.limits).values()))
        self.working = self.buffers + NUM_BUCKETS * self.bucket + _reserved_bytes(config, ops, self.limits)
        if ops.is_cuda:
            self.working += 2 * costs.slack  # at the end of each cache, and of its lendable part
        self.total = self.num_copies * self.weights + self.working + self.kv

    @property
    def headroom(self) -> int:
        """What stays free on a GPU that the engine fills. All that is allocated outside the arenas comes from it."""
        return max(int((1 - _GPU_FRACTION) * self.device_bytes), self.working - self.buffers + _NCCL_BYTES)

    def filling_bytes(self, free: int) -> int:
        """Returns the memory for the weights and KV of an engine that fills its GPU."""
        return free - self.headroom - self.buffers


def _refusal(
    options: EngineOptions, config: ModelConfig, ops: Ops, needs: MemoryNeeds, free: int, allowed: int
) -> StartupError:
    """Returns the error for a model that does not fit, with the smallest `tp_size` that would."""
    remedy = "No tp_size fits in that much a rank"
    for tp_size in usable_tp_sizes(config):
        if (
            tp_size > options.tp_size
            and MemoryNeeds(options, config, ops, tp_size, free, needs.device_bytes).total <= allowed
        ):
            remedy = f"tp_size={tp_size} fits if each rank has as much"
            break
    available = f"but has {_gigabytes(free)} free"
    if allowed < free:
        available = f"but gpu_memory_utilization={options.gpu_memory_utilization} allows it {_gigabytes(allowed)}"
    weights = "two copies of the weights" if needs.num_copies > 1 else "weights"
    cache = f"{needs.kv_tokens} tokens of KV" + (" with recurrent states" if needs.costs.state else "")
    return StartupError(
        f"Each rank needs {_gigabytes(needs.total)} {available} on {ops.device}: "
        f"{_gigabytes(needs.num_copies * needs.weights)} for {weights}, "
        f"{_gigabytes(needs.kv)} for {cache} and {_gigabytes(needs.working)} to work in. "
        f"{remedy}. A narrower dtype or a smaller cache needs less"
    )


def _alone_below(options: EngineOptions) -> int:
    """Returns the bytes outside a rank's own allocations from which it counts as sharing its GPU."""
    return _ALONE_BELOW_BYTES if options.tp_size == 1 else 2 * _ALONE_BELOW_BYTES


def _without_taken_share(options: EngineOptions, free: int, device_bytes: int) -> EngineOptions:
    """Drops a `gpu_memory_utilization` that another process has eaten into. It would leave that process nothing."""
    share = (options.gpu_memory_utilization or 0) * device_bytes
    is_gpu_shared = device_bytes - free >= _alone_below(options)
    if share > free and is_gpu_shared:
        return msgspec.structs.replace(options, gpu_memory_utilization=None)
    return options


def _allowed_bytes(options: EngineOptions, ops: Ops, free: int, device_bytes: int) -> int:
    """Returns the most that a rank may take. As in vLLM, `gpu_memory_utilization` counts from the whole GPU."""
    is_cache_sized = options.kv_cache_tokens or options.memory_fraction
    if ops.is_cuda and options.gpu_memory_utilization and not is_cache_sized:
        return min(free, int(options.gpu_memory_utilization * device_bytes))
    return free


def _chosen_bytes(options: EngineOptions, ops: Ops, needs: MemoryNeeds, free: int) -> float | None:
    """Returns the memory that the options give to the weights and KV together, or None if they leave that open."""
    if options.memory_fraction:
        return options.memory_fraction * free
    if ops.is_cuda and options.gpu_memory_utilization:
        return free  # which `_allowed_bytes` has cut down
    if ops.is_cuda and options.colocated is False:
        return needs.filling_bytes(free)
    return None


def _first_size(
    options: EngineOptions, ops: Ops, needs: MemoryNeeds, free: int, weights: int
) -> tuple[CacheCosts, int, int]:
    """Chooses the cache that samples can always count on, given the bytes that all copies of the weights take.

    Returns its costs, which have the final `max_model_len`, and its numbers of pages and states.
    """
    spare = free - weights - needs.working
    if ops.is_cuda:
        spare -= _NCCL_BYTES  # not every engine needs it, so none is refused for want of it
    chosen_bytes = _chosen_bytes(options, ops, needs, free)
    budget = _KV_FRACTION * spare if chosen_bytes is None else min(spare, chosen_bytes - weights)

    costs = needs.costs
    if options.kv_cache_tokens:
        costs = costs.up_to(options.kv_cache_tokens)
        num_pages = needs.kv_pages
    else:
        costs = costs.up_to(max(needs.kv_tokens, costs.length_for_states(int(budget))))
        num_pages = max(needs.kv_pages, costs.pages_in(budget, costs.useful_pages))
        context_pages = costs.limits.pages_for(costs.limits.max_model_len)
        if chosen_bytes is None and costs.bytes_with(context_pages) <= _CONTEXT_FRACTION * spare:
            num_pages = max(num_pages, context_pages)

    num_states = costs.states_beside(num_pages)
    if num_states:  # pages that the user has asked for may leave less room
        room = (spare if chosen_bytes is None else int(budget)) - num_pages * costs.page
        num_states = max(LEAST_STATES, min(num_states, room // costs.state))
    return costs.up_to(costs.length_in(num_pages)), num_pages, num_states


def _for_gpu(
    plan: MemoryPlan, options: EngineOptions, ops: Ops, needs: MemoryNeeds, costs: CacheCosts, free: int
) -> MemoryPlan:
    """Makes the memory of the second copy a part of the cache, and lets a cache of the default size grow."""
    least_pages = plan.limits.pages
    least_states = plan.limits.states
    staging_pages, staging_states = (0, 0) if options.staging is False else costs.loan(needs.weights, least_pages)
    if plan.staging:
        least_states += staging_states
        if options.kv_cache_tokens:
            least_pages = max(least_pages, staging_pages + costs.limits.pages_for(costs.limits.max_model_len))
        else:
            least_pages += staging_pages
    is_staged_apart = plan.staging and not staging_pages  # a model without KV has no pages to lend

    pages = least_pages
    states = least_states
    if not options.kv_cache_tokens and _chosen_bytes(options, ops, needs, free) is None:
        room = needs.filling_bytes(free) - (2 if is_staged_apart else 1) * needs.weights
        pages = max(least_pages, costs.pages_in(room, staging_pages + costs.useful_pages))
        if pages > least_pages:
            states = max(least_states, costs.states_beside(pages))
    limits = replace(costs.sized(pages, states), least_pages=least_pages)
    limits = replace(limits, staging_pages=staging_pages, staging_states=staging_states)

    growth = None
    if pages > least_pages:
        limits = replace(limits, least_states=least_states if states else None)
        page_bytes = costs.page - (least_states - states) * costs.state // (pages - least_pages)
        # A model allocates its own states only as samples come.
        headroom = needs.headroom + least_states * (costs.state - costs.declared_state)
        alone_below = 0 if options.colocated is True else _alone_below(options)
        growth = CacheGrowth(max(1, page_bytes), pages, headroom, alone_below)
    if not limits.can_lend(pages):
        limits = replace(limits, staging_pages=0, staging_states=0)
    return replace(plan, limits=limits, staging=is_staged_apart or limits.can_lend(least_pages), growth=growth)


def plan_memory(
    options: EngineOptions, config: ModelConfig, ops: Ops, free: int, device_bytes: int | None = None
) -> MemoryPlan:
    """Divides `free` bytes, the least that any rank has, or raises a StartupError. All ranks get the same plan.

    `device_bytes` is the size of the device. By default all of it is free.
    """
    needs = MemoryNeeds(options, config, ops, options.tp_size, free, device_bytes or free)
    length = needs.limits.max_model_len
    if length > config.max_positions:
        raise StartupError(f"max_model_len={length} is more than the model's {config.max_positions} positions")
    if options.max_model_len and needs.kv_tokens < length:
        raise StartupError(f"kv_cache_tokens={options.kv_cache_tokens} cannot hold a sample of max_model_len={length}")
    options = _without_taken_share(options, free, needs.device_bytes)
    allowed = _allowed_bytes(options, ops, free, needs.device_bytes)
    if needs.total > allowed:
        raise _refusal(options, config, ops, needs, free, allowed)

    second_copy_fits = 2 * needs.weights <= min(_STAGING_FRACTION * allowed, allowed - needs.working - needs.kv)
    staging = second_copy_fits if options.staging == "auto" else options.staging
    copies = 2 if staging else 1
    costs, num_pages, num_states = _first_size(options, ops, needs, allowed, copies * needs.weights)
    plan = MemoryPlan(
        costs.sized(num_pages, num_states), staging, needs.bucket, costs.page / PAGE_TOKENS / needs.weights
    )
    return _for_gpu(plan, options, ops, needs, costs, allowed) if ops.is_cuda else plan
