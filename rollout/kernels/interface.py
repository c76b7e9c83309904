"""The ops that a model is written in. Each works on fixed buffers, so a whole step can be recorded and replayed."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

PAGE_TOKENS = 32


class RowCount:
    """How many leading rows of a buffer the current step uses. Recorded programs read it when they run."""

    def __init__(self, value: int = 0) -> None:
        self.cell = np.array([value], np.int64)

    def __index__(self) -> int:
        return int(self.cell[0])

    def set(self, value: int) -> None:
        self.cell[0] = value


@dataclass(frozen=True)
class Batch:
    """A step's tokens, one a row. Rows that share KV pages are read together when they are adjacent."""

    rows: RowCount
    tokens: Tensor  # int32 [max rows]
    positions: Tensor  # int32 [max rows]
    slots: Tensor  # int32 [max rows]: the row's line of `page_table`
    page_table: Tensor  # int32 [max samples, max pages]
    output_rows: RowCount
    output_sources: Tensor  # int32 [max outputs]: the rows that need logits


@dataclass(frozen=True)
class Weight:
    """A parameter. Only the backend that wrote `data` knows the order of a matrix's values."""

    data: Tensor  # flat
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Heads:
    query: int
    kv: int
    size: int


class Draw(IntEnum):
    """Columns of the float64 table that tells `Ops.sample` what to do with each row of logits."""

    TEMPERATURE = 0  # 0 takes the likeliest token and reports the plain log-softmax
    TOP_K = 1
    TOP_P = 2
    MIN_P = 3
    PENALTY = 4
    KEEP_LOGPROBS = 5  # if set, the row of logits is overwritten with the distribution's logprobs
    SLOT = 6  # the row's line of `seen`
    UNIFORM = 7  # in [0, 1): the token is the one at this point of the cumulative distribution
    FORCED = 8  # a token to score instead of drawing one, or -1


class Tally(NamedTuple):
    """What a checked copy saw."""

    checksum: int
    finite: bool
    rounded: bool


class Ops(ABC):
    def __init__(self, device: torch.device, weight_dtype: torch.dtype, activation_dtype: torch.dtype) -> None:
        self.device = device
        self.weight_dtype = weight_dtype
        self.activation_dtype = activation_dtype

    # Layouts

    @abstractmethod
    def row_stride(self, columns: int) -> int:
        """The distance, in values, between the rows of a buffer of activations."""

    @abstractmethod
    def weight_values(self, shape: tuple[int, ...]) -> int:
        """The length of `Weight.data`. It must start as zeros."""

    @abstractmethod
    def page_values(self, heads: Heads) -> int:
        """The length of one layer's KV page. A layer's cache is a [pages, page_values] tensor."""

    @abstractmethod
    def write_rows(self, weight: Weight, first_row: int, values: Tensor, first_index: int, index_stride: int) -> Tally:
        """Casts, checks and stores rows. `values[r, c]` has the logical index first_index + r * index_stride + c."""

    @abstractmethod
    def copy_rows(self, source: Weight, target: Weight, first_row: int, rows: int) -> None: ...

    # Programs

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        """A faster equivalent of `step`, which may do nothing but call the ops below."""
        return step

    def call(self, function: Callable[[], None]) -> None:
        """Runs ordinary Python, such as a collective, at this point of a program."""
        function()

    def progress(self) -> int:
        """A number that changes while a long program advances."""
        return 0

    # Maths

    @abstractmethod
    def embed(self, batch: Batch, table: Weight, first_token: int, out: Tensor) -> None:
        """Looks tokens up in a table that starts at `first_token`. Tokens outside it give zeros."""

    @abstractmethod
    def linear(self, rows: RowCount, x: Tensor, weight: Weight, bias: Weight | None, out: Tensor) -> None: ...

    @abstractmethod
    def add_rms_norm(
        self, rows: RowCount, residual: Tensor, update: Tensor | None, weight: Weight, eps: float, out: Tensor
    ) -> None:
        """Adds `update` to `residual` in place, and writes the normalised sum."""

    @abstractmethod
    def silu_gate(self, rows: RowCount, gate_up: Tensor, out: Tensor) -> None: ...

    @abstractmethod
    def take_rows(self, rows: RowCount, x: Tensor, sources: Tensor, out: Tensor) -> None: ...

    @abstractmethod
    def rotate_and_store(
        self,
        batch: Batch,
        heads: Heads,
        qkv: Tensor,
        norms: tuple[Weight, Weight] | None,
        eps: float,
        cos_sin: Tensor,
        cache: Tensor,
    ) -> None:
        """Normalises (given `norms`) and rotates queries and keys in place, then caches keys and values."""

    @abstractmethod
    def attend(self, batch: Batch, heads: Heads, qkv: Tensor, cache: Tensor, window: int, out: Tensor) -> None:
        """Causal attention over the cache: over the last `window` positions, or all of them if it is 0."""

    @abstractmethod
    def sample(
        self, rows: RowCount, logits: Tensor, draws: Tensor, seen: Tensor, tokens: Tensor, logprobs: Tensor
    ) -> None:
        """Picks a token a row as `draws` says, or -1 where a logit is not finite. `logits` is overwritten.

        `seen` is uint8 [max samples, vocabulary]. A row with a penalty reads its line and marks the new token.
        Tokens that tie with the last one kept by top-k or top-p are kept too.
        """
