"""One step: the plan that the scheduler sends to every rank, and the output that it gets back."""

import msgspec
import numpy as np

from rollout.protocol.outputs import RoutedExperts
from rollout.protocol.sampling_params import SamplingParams

DRAW = -1  # in `StepPlan.forced`: the output's token is sampled
NO_STATE = -1  # as a source it stands for zeros, and as a target for storing nothing

_NO_VALUES = np.zeros(0, np.int32)


class NewSequence(msgspec.Struct, array_like=True):
    """What the ranks need to know of a sequence that takes a slot, for the first time or after a preemption."""

    slot: int
    params: SamplingParams
    seed: int
    history: list[int]  # its tokens so far, if a penalty needs them
    prompt_length: int = 1
    # Its tokens so far, and the most that it may reach. The model's cache salt comes from these same two numbers.
    length: int = 1
    max_length: int = 0


class StepPlan(msgspec.Struct, tag=True):
    """One forward pass. It has a row for each token that is computed, and an output for each row that needs logits.

    Its arrays are int32. A sequence's rows are adjacent and in order, and are called its run.

    A run starts from its source state, and each row that has a target stores the state after that row. A run's last row
    always has one. Other rows may, but only with `SchedulerConfig.saves_within_runs`. Runs may start and stop at any
    position. No two rows have the same target. Several runs may have the same source, and then no row stores to it. A
    source that only one run reads may be one of that run's own targets, as it is in a plain decode. So no run reads
    what another stores in the same step. A target may hold anything before it is stored to.
    """

    new_sequences: list[NewSequence] = []
    # [pages, 3]: a page table, an index in it, and a page. A sequence's table for cache group g is number
    # g * max_running + slot. Entries for pages wholly behind a row's window are stale, and may name any page.
    new_pages: np.ndarray = _NO_VALUES.reshape(0, 3)

    # One entry for each row:
    tokens: np.ndarray = _NO_VALUES  # -1 - i stands for output i of the step before, which is still running
    positions: np.ndarray = _NO_VALUES
    slots: np.ndarray = _NO_VALUES
    policies: np.ndarray = _NO_VALUES  # their numbers, if the engine has named policies. All are on one base
    # And for a model with recurrent state:
    state_sources: np.ndarray = _NO_VALUES  # the same for all rows of a run; `NO_STATE` if it starts at position 0
    state_targets: np.ndarray = _NO_VALUES
    # And in a draft step, [rows, 2]: the index of the first page that a row does not attend to, and how many it skips.
    # No sliding window reaches those. Such a step has one row for each sequence, and its outputs are only tokens.
    skipped_pages: np.ndarray = _NO_VALUES.reshape(0, 2)

    # One entry for each output:
    output_sources: np.ndarray = _NO_VALUES  # its row
    forced: np.ndarray = _NO_VALUES  # a token to score, or `DRAW`

    # Each is a source and a target, and in one list nothing is both. Pages from `SchedulerConfig.pages` up have no KV.
    early_page_copies: list[tuple[int, int]] = []  # copied before the pass, and after all of the step before
    page_copies: list[tuple[int, int]] = []  # copied after the pass
    state_copies: list[tuple[int, int]] = []  # only in a step without rows, to empty the states that a sync borrows

    awaits_masks: bool = False  # its tokens are drawn only once its `TokenMasks` have come

    @property
    def is_draft(self) -> bool:
        return len(self.skipped_pages) > 0


class TokenMasks(msgspec.Struct, tag=True):
    """The tokens that the outputs of the newest step may draw. They depend on what the step before it has drawn."""

    rows: np.ndarray  # for each output: 1 + its row of `masks`, or 0 if all tokens are allowed
    masks: np.ndarray  # bit t % 32 of word t // 32 is set if token t is allowed
    forced_outputs: list[int]  # those that have only one token to draw


def encode_array(values: np.ndarray) -> tuple[tuple[int, ...], bytes]:
    """Returns the shape and the bytes of one of a plan's arrays. It is msgspec's `enc_hook`."""
    assert values.dtype == np.int32
    return values.shape, values.tobytes()


def decode_array(_kind: type, encoded: tuple[list[int], bytes]) -> np.ndarray:
    """Undoes `encode_array`. It is msgspec's `dec_hook`."""
    shape, data = encoded
    return np.ndarray(shape, np.int32, bytearray(data))  # a copy, since torch warns of read-only memory


class StepOutput(msgspec.Struct):
    """A step's results, indexed by output. The dicts have only the outputs whose samples asked for them."""

    tokens: list[int] = []  # -1 marks logits that were not finite
    logprobs: list[float] = []
    top_logprobs: dict[int, dict[int, float]] = {}
    masks: dict[int, bytes] = {}  # rows of a `SamplingMask`
    routes: dict[int, RoutedExperts] = {}
    entropies: list[float] = []
    forced_outputs: set[int] = set()  # as in `TokenMasks`
