"""Says which part of each checkpoint tensor a rank keeps, and in which rows of which parameter.

A *tensor* has the name and the shape that the trainer knows. A *parameter* is what the kernels read: one rank's parts
of one or more tensors, stacked by rows, such as a layer's q_proj, k_proj and v_proj.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from rollout.kernels.memory import Arena, Block
from rollout.kernels.ops import Ops
from rollout.kernels.specs import GROUP_ROWS, Weight
from rollout.protocol.errors import SyncError
from rollout.protocol.sync_commands import ExpertStack, Slice, Whole

DTYPES = {name: getattr(torch, name) for name in ("bfloat16", "float16", "float32", "float64")}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def parse_dtype(tensor_name: str, name: str) -> torch.dtype:
    """Returns the dtype called `name`, or raises a SyncError if a weight cannot have it."""
    if name not in DTYPES:
        raise SyncError(f"{tensor_name} has dtype {name}. Weights must be one of {', '.join(DTYPES)}")
    return DTYPES[name]


def slice_of(values: Tensor, first_row: int, kept: Slice) -> tuple[int, Tensor]:
    """Cuts what a rank keeps out of whole rows that start at `first_row`. Returns its first row, and its values."""
    shape = values.shape
    rows = kept.rows_among(first_row, shape[0])
    if len(rows) < shape[0]:
        values = values[rows.start - first_row :][: len(rows)]
    if len(shape) > 1 and kept.stop_column - kept.first_column < shape[1]:
        values = values[:, kept.first_column : kept.stop_column]
    return rows.start, values


@dataclass(frozen=True)
class ShardSpec:
    """The part of one tensor that a rank keeps, and where in a parameter it goes."""

    shape: tuple[int, ...]  # of the whole tensor
    rows: range  # empty if only other ranks keep it
    columns: range  # range(1) for a vector
    parameter: str
    parameter_row: int
    transposed: bool  # its columns are the parameter's rows

    @property
    def parameter_rows(self) -> int:
        """How many rows of the parameter it fills."""
        if not self.rows:
            return 0
        return len(self.columns) if self.transposed else len(self.rows)

    @property
    def width(self) -> int:
        """The length of a row of the whole tensor."""
        return self.shape[1] if len(self.shape) > 1 else 1

    @cached_property
    def kept(self) -> Slice:
        return Slice(self.rows.start, self.rows.stop, self.columns.start, self.columns.stop)

    def index(self, row: int) -> int:
        """Returns the index, in the flattened whole tensor, of the first value kept from a row."""
        return row * self.width + self.columns.start


class ExpertShard(NamedTuple):
    """What a rank keeps of each matrix in a packed tensor of experts."""

    stack: ExpertStack
    outputs: range
    inputs: range
    top_k: int  # the experts that one token goes through


@dataclass
class Layout:
    """One rank's weights, as a model's blocks declare them. It does not change once the model is built."""

    parameters: dict[str, tuple[int, ...]] = field(default_factory=dict)  # the shape of each
    precisions: dict[str, Literal["float32", "activation"]] = field(default_factory=dict)  # if not the weights' dtype
    places: dict[str, ShardSpec] = field(default_factory=dict)  # by tensor
    aliases: dict[str, str] = field(default_factory=dict)  # a tied tensor's other name, to the one in `places`
    wholes: dict[str, Whole] = field(default_factory=dict)  # fused or renamed tensors, by their parts in `places`
    ignored: list[str] = field(default_factory=list)  # patterns of names that may come and are not needed
    adaptable: dict[str, tuple[int, int]] = field(default_factory=dict)  # tensors that take LoRA: (outputs, inputs)
    adaptable_experts: dict[str, ExpertShard] = field(default_factory=dict)  # by packed tensor, which is a parameter
    routed_experts: set[str] = field(default_factory=set)  # tensors that a native MoE block reads only if routed to

    def add(
        self,
        parameter: str,
        name: str,
        shape: tuple[int, ...],
        rows: range | None = None,
        columns: range | None = None,
        transposed: bool = False,
    ) -> None:
        """Appends part of the tensor `name`, by default all of it, to a parameter's rows."""
        if rows is None:
            rows = range(shape[0])
        if columns is None:
            columns = range(math.prod(shape[1:]))
        first_row = self.parameters[parameter][0] if parameter in self.parameters else 0
        spec = ShardSpec(shape, rows, columns, parameter, first_row, transposed)
        self.places[name] = spec
        if not rows:
            return
        num_rows = first_row + spec.parameter_rows
        width = len(rows) if transposed else len(columns)
        self.parameters[parameter] = (num_rows, width) if len(shape) > 1 else (num_rows,)

    def end_group(self, parameter: str) -> None:
        """Ends one matrix of a stack for `Ops.grouped_linear`, by padding the rows to a multiple of GROUP_ROWS."""
        num_rows, width = self.parameters[parameter]
        padding = -num_rows % GROUP_ROWS
        self.parameters[parameter] = (num_rows + padding, width)

    def takes_adapter(self, name: str) -> bool:
        """Returns whether LoRA on a tensor, which may be a fused one, can be applied without merging."""
        first_part = self.wholes[name].parts[0] if name in self.wholes else name
        place = self.places.get(first_part)
        return first_part in self.adaptable or (place is not None and place.parameter in self.adaptable_experts)

    def dtype_of(self, parameter: str, ops: Ops) -> torch.dtype:
        """Returns the dtype that a parameter is stored in."""
        precision = self.precisions.get(parameter)
        if precision is None:
            return ops.weight_dtype
        return torch.float32 if precision == "float32" else ops.activation_dtype


def weight_blocks(layout: Layout, ops: Ops) -> list[Block]:
    """Returns the memory that each parameter needs in this backend."""
    blocks: list[Block] = []
    for parameter, shape in layout.parameters.items():
        dtype = layout.dtype_of(parameter, ops)
        blocks.append(((ops.weight_values(shape, dtype),), dtype))
    return blocks


class WeightSet:
    """Owns the memory of one full set of a layout's parameters: the live weights, or the staged ones."""

    def __init__(self, layout: Layout, ops: Ops, borrowed: Tensor | None = None) -> None:
        self.layout = layout
        self.has_memory = borrowed is None  # borrowed memory is its own only during a loan, and is otherwise KV
        self.arena = Arena(weight_blocks(layout, ops), ops.device, borrowed)
        stored = zip(layout.parameters.items(), self.arena.tensors, strict=True)
        self.weights = {parameter: Weight(data, shape) for (parameter, shape), data in stored}
