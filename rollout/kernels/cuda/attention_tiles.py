"""The tile settings of the attention kernel, and the plan's sizes that follow from them.

The settings are those that compile with no spills and with loads in flight. No GPU has compared them with others,
which `benchmarks/sweep_attention.py` does.
"""

import math
from typing import NamedTuple

import torch

from rollout.kernels.cuda.attention_plan import MIN_SPLIT_LENGTH, SPLIT_MULTIPLE, PlanConfig
from rollout.kernels.cuda.prefix_tree import SharingRules
from rollout.kernels.specs import AttentionSpec

WORKSPACE_BYTES = 128 << 20  # for the softmax states of a round, unless one row needs more
_MIN_BLOCK = 16  # of an operand of `tl.dot`
_MLA_GROUP = 16
_MAX_FIXED_SPLIT = 1024
_LARGE_SHARED_MEMORY = (9, 10)  # these generations have 227 KiB for a program, and the others as little as 99
_WIDEST_V_BESIDE_K = 256  # for which a narrow tile's blocks fit in those 99


class Tile(NamedTuple):
    """How one launch of the kernel is compiled. A query is one head of one row."""

    queries: int
    block: int  # the positions that a program takes at once
    num_warps: int
    num_stages: int  # the page table's load takes half of them, so 5 keep one block in flight behind the current one
    programs_per_sm: int  # the plan splits until a launch has this many


class Tiles(NamedTuple):
    """The settings of a layer's two launches."""

    wide: Tile  # for shared prefixes and prefill
    narrow: Tile  # for a row's own positions
    deterministic: bool


# By the bytes of a value and the widest V that they serve: the wide, the narrow and the deterministic tile.
# float32 products use no tensor cores, and hold their operands in registers.
_TILES = {
    (2, 128): (Tile(128, 64, 8, 5, 1), Tile(16, 64, 4, 5, 3), Tile(64, 32, 4, 7, 2)),
    (2, 256): (Tile(64, 32, 8, 5, 1), Tile(16, 32, 4, 5, 3), Tile(32, 32, 4, 5, 2)),
    (2, 512): (Tile(32, 32, 8, 5, 1), Tile(16, 32, 8, 5, 2), Tile(16, 32, 8, 5, 2)),
    (4, 16): (Tile(64, 64, 8, 2, 2), Tile(16, 64, 8, 2, 2), Tile(64, 64, 8, 2, 2)),
    (4, 128): (Tile(32, 32, 8, 2, 2), Tile(16, 32, 8, 2, 2), Tile(32, 32, 8, 2, 2)),
    (4, 512): (Tile(16, 16, 8, 2, 2), Tile(16, 16, 8, 2, 2), Tile(16, 16, 8, 2, 2)),
}


def block_size(size: int) -> int:
    """Returns the width of the Triton block that holds `size` columns of a product's operand."""
    return max(_MIN_BLOCK, 1 << (size - 1).bit_length())


def group_size(spec: AttentionSpec) -> int:
    """Returns how many query heads a program takes. MLA's are grouped so that a tile's sums fit in registers."""
    return math.gcd(spec.num_heads, _MLA_GROUP) if spec.is_mla else spec.num_heads // spec.num_kv_heads


def _with_half_the_block(tile: Tile) -> Tile:
    return tile._replace(block=max(_MIN_BLOCK, tile.block // 2))


def tiles_for(spec: AttentionSpec, dtype: torch.dtype, deterministic: bool, generation: int = 9) -> Tiles:
    """Looks up the settings for a layer. `generation` is the major number of the GPU's compute capability."""
    widths = [width for itemsize, width in _TILES if itemsize == dtype.itemsize]
    width = next((width for width in widths if width >= spec.v_head_dim), widths[-1])
    least_queries = block_size(group_size(spec))
    wide, narrow, fixed = (
        tile._replace(queries=max(tile.queries, least_queries)) for tile in _TILES[dtype.itemsize, width]
    )
    if generation not in _LARGE_SHARED_MEMORY and dtype != torch.float32:
        wide = _with_half_the_block(wide)
        if spec.v_head_dim > _WIDEST_V_BESIDE_K and not spec.is_mla:  # MLA's values are a part of its keys
            narrow = _with_half_the_block(narrow)
            fixed = _with_half_the_block(fixed)
    # The order of a sum across a tile depends on its shape, so invariance needs one shape for all items.
    if deterministic:
        wide = narrow = fixed
    return Tiles(wide, narrow, deterministic)


def state_bytes(spec: AttentionSpec) -> int:
    """Returns the size of a row's softmax state: each head's sums, peak score and total weight, in float32."""
    return spec.num_heads * (spec.v_head_dim + 2) * torch.float32.itemsize


def plan_config(spec: AttentionSpec, tiles: Tiles, num_sms: int, workspace_bytes: int = WORKSPACE_BYTES) -> PlanConfig:
    """Returns the plan's sizes for a GPU of `num_sms` multiprocessors."""
    group = group_size(spec)
    num_groups = spec.num_heads // group
    # A state is written and read in float32, and a position is a key and a value in 16 bits.
    sharing = SharingRules(tile_rows=tiles.wide.queries // group, state_cost=2 * group)
    fixed_split = 0
    if tiles.deterministic:
        # This gives a lone sample of 32k positions 256 programs, or 128 if there is one KV head.
        fixed_split = min(_MAX_FIXED_SPLIT, max(MIN_SPLIT_LENGTH, SPLIT_MULTIPLE * num_groups))
        sharing = sharing._replace(
            stop_multiple=max(tiles.wide.block, sharing.stop_multiple),
            start_multiple=fixed_split,
            tile_multiple=fixed_split,
        )
    else:  # a fixed split gives a row a state for each run of positions, even for one that it cannot see
        sharing = sharing._replace(sliding_window=spec.sliding_window)
    return PlanConfig(
        sharing,
        narrow_rows=tiles.narrow.queries // group,
        wide_items=max(1, tiles.wide.programs_per_sm * num_sms // num_groups),
        narrow_items=max(1, tiles.narrow.programs_per_sm * num_sms // num_groups),
        fixed_split=fixed_split,
        max_states=workspace_bytes // state_bytes(spec),
    )
