"""How Triton kernels read LoRA's table, and the update that the experts' product adds to its sums."""

import triton
import triton.language as tl

from rollout.kernels.lora import LORA_ALIGNMENT, Entry

ENTRY = tl.constexpr(len(Entry))
_UP = tl.constexpr(int(Entry.UP))
_RANK = tl.constexpr(int(Entry.RANK))
_ALIGNMENT = tl.constexpr(LORA_ALIGNMENT)
_RANK_STEP = tl.constexpr(16)  # the least depth of a product


@triton.jit
def _policies_of(policies: tl.tensor, token_rows: tl.tensor, row: tl.tensor, num_rows: tl.tensor) -> tl.tensor:
    """Returns the policy of each row, or -1 for a row that is not in use. That one's may have been dropped."""
    token = row
    if token_rows is not None:
        token = tl.load(token_rows + row, mask=row < num_rows, other=0)
    return tl.load(policies + token, mask=row < num_rows, other=-1)


@triton.jit
def _next_policy(owners: tl.tensor, below: tl.tensor) -> tl.tensor:
    """Returns the highest policy among `owners` that is lower than `below`, or -1."""
    return tl.max(tl.where(owners < below, owners, -1))


@triton.jit
def _factor_at(address: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Reads an address from the table, as a pointer to the dtype of `like`."""
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(like.dtype.element_ty)), 16)


@triton.jit
def _aligned(size: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    """Returns a size as int32. If it is ALIGNED it shows that to the compiler, which can then use wide loads."""
    size = tl.cast(size, tl.int32)
    if ALIGNED:
        size = size // _ALIGNMENT * _ALIGNMENT
    return size


@triton.jit
def _with_expert_update(
    sums: tl.tensor,  # [rows, columns]
    table: tl.tensor,
    owners: tl.tensor,  # [rows, 1]
    inputs: tl.tensor,  # [rows, 1]: points to each row's values
    up_row: tl.tensor,  # [1, columns]: each column's row in an up factor that is seen as [any, lora_rank]
    has_column: tl.tensor,  # [1, columns]
    like: tl.tensor,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """Returns `sums` plus each row's values times its policy's up factor."""
    policy = tl.max(owners)
    while policy >= 0:
        rank = _aligned(tl.load(table + policy * ENTRY + _RANK), ALIGNED)
        up = _factor_at(table + policy * ENTRY + _UP, like) + up_row.to(tl.int64) * rank
        for first_rank in range(0, rank, _RANK_STEP):
            ranks = first_rank + tl.arange(0, _RANK_STEP)
            a = tl.load(inputs + ranks[None, :], mask=(owners == policy) & (ranks < rank)[None, :], other=0.0)
            b = tl.load(up + ranks[:, None], mask=has_column & (ranks < rank)[:, None], other=0.0)
            sums = tl.dot(a.to(b.dtype), b, sums, input_precision="ieee")
        policy = _next_policy(owners, policy)
    return sums
