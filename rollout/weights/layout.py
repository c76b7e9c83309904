"""The copy plan: which part of each checkpoint tensor a rank keeps, and in which rows of which parameter."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from rollout.protocol.commands import Slice
from rollout.protocol.errors import SyncError

DTYPES = {name: getattr(torch, name) for name in ("bfloat16", "float16", "float32", "float64")}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def parse_dtype(tensor_name: str, name: str) -> torch.dtype:
    if name not in DTYPES:
        raise SyncError(f"{tensor_name} has dtype {name}. Weights must be one of {', '.join(DTYPES)}")
    return DTYPES[name]


def slice_of(values: Tensor, first_row: int, kept: Slice) -> tuple[int, Tensor]:
    """What a rank keeps of whole rows that start at `first_row`, and the row where that starts."""
    shape = values.shape
    rows = kept.rows_among(first_row, shape[0])
    if len(rows) < shape[0]:
        values = values[rows.start - first_row :][: len(rows)]
    if len(shape) > 1 and kept.stop_column - kept.first_column < shape[1]:
        values = values[:, kept.first_column : kept.stop_column]
    return rows.start, values


@dataclass(frozen=True)
class Place:
    shape: tuple[int, ...]  # of the whole tensor
    rows: range
    columns: range  # range(1) for a vector
    parameter: str
    parameter_row: int

    @property
    def width(self) -> int:
        return self.shape[1] if len(self.shape) > 1 else 1

    @cached_property
    def kept(self) -> Slice:
        return Slice(self.rows.start, self.rows.stop, self.columns.start, self.columns.stop)

    def index(self, row: int) -> int:
        """The logical index of the first value kept from a row."""
        return row * self.width + self.columns.start


@dataclass
class Layout:
    parameters: dict[str, tuple[int, ...]] = field(default_factory=dict)
    places: dict[str, Place] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)

    def add(
        self, parameter: str, name: str, shape: tuple[int, ...], rows: range | None = None, columns: range | None = None
    ) -> None:
        """Appends part of a tensor, by default all of it, to a parameter's rows."""
        rows, columns = rows or range(shape[0]), columns or range(shape[1] if len(shape) > 1 else 1)
        filled = self.parameters.get(parameter, (0,))[0]
        self.places[name] = Place(shape, rows, columns, parameter, filled)
        self.parameters[parameter] = (filled + len(rows), len(columns))[: len(shape)]
