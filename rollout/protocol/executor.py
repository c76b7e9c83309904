"""The plans that rank 0's executor sends to every rank."""

import msgspec

from rollout.protocol.policies import LIVE, Bases
from rollout.protocol.step import StepPlan, TokenMasks


class Collect(msgspec.Struct, tag=True):
    """Waits for the oldest pending step."""


class ReleaseMemory(msgspec.Struct, tag="sleep"):
    """Puts a rank to sleep. With `keep_weights`, it first offloads the live weights to the host."""

    keep_weights: bool


class RestoreMemory(msgspec.Struct, tag="wake"):
    """Wakes a rank, or with `weights_only` restores just the live weights."""

    weights_only: bool


class GrowIfAlone(msgspec.Struct, tag="grow"):
    """Grows the KV cache, unless another process holds memory on any rank's GPU."""


class ShrinkCache(msgspec.Struct, tag="shrink"):
    """Takes the KV cache back to its least size, to make room for a policy. No sequence may be running."""


class GrowCache(msgspec.Struct, tag="regrow"):
    """Grows the KV cache into the memory that is left."""


class BeginWrite(msgspec.Struct, tag="begin"):
    """Begins a sync's transaction, on the staged weights or else in place."""

    staged: bool
    may_round: bool
    lora_ranks: dict[str, int]  # by weight, of the adapter that the sync brings
    policy: int = LIVE
    is_snapshot: bool = False  # it brings a copy of the live adapter


class CopyBase(msgspec.Struct, tag="copy"):
    """Copies a policy's base for a sync that brings weights, before or after its `BeginWrite`.

    A named policy's sync writes to the copy. In the live policy's, the copy is for the policies that share its base.
    """

    policy: int


class LendPages(msgspec.Struct, tag="lend"):
    """Gives the KV cache's first pages, which no sequence uses now, to the staged weights until the sync ends."""


class StageApart(msgspec.Struct, tag="stage"):
    """Stages just these tensors, in memory of their own. The ranks refuse if they are too large for that."""

    names: list[str]


class CommitWrite(msgspec.Struct, tag="commit"):
    """Makes what the transaction has written its policy's weights."""

    bases: Bases = {}  # from then on


class AbortWrite(msgspec.Struct, tag="abort"):
    """Drops the transaction."""

    bases_if_spoiled: Bases = {}  # if it has left the live weights half written


class FreePolicy(msgspec.Struct, tag="free"):
    """Frees what only a dropped policy has needed."""

    bases: Bases  # of those that remain


class RecordGraphs(msgspec.Struct, tag="record"):
    """Records the step's graphs again, as far as new policies call for it. That may compile kernels."""


# What all ranks do to their memory together, while no step is pending.
MemoryChange = (
    ReleaseMemory
    | RestoreMemory
    | GrowIfAlone
    | ShrinkCache
    | GrowCache
    | BeginWrite
    | CopyBase
    | LendPages
    | StageApart
    | CommitWrite
    | AbortWrite
    | FreePolicy
    | RecordGraphs
)

Plan = StepPlan | TokenMasks | Collect | MemoryChange
