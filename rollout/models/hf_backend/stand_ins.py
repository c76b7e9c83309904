"""Gives a model cheap functions and values of the right shapes, so that its code runs without its weights."""

import zlib
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rollout.models.hf_backend.matrix import Lookup, Matrix, Product
from rollout.models.hf_backend.meta_model import ParamRef
from rollout.models.hf_backend.tensor_parallel import Split

_MAX_STORED_VALUES = 1 << 19


class _Repeated(Tensor):
    """Stands for a large plain tensor by one repeated row. A product with it only repeats its input's columns."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if function.__name__ in ("linear", "bmm", "matmul", "__matmul__") and isinstance(arguments[1], cls):
                x, weight = arguments[:2]
                width = weight.shape[0 if function.__name__ == "linear" else -1]
                return x[..., torch.arange(width) % x.shape[-1]]
            result = function(*arguments, **keywords or {})
            is_view = isinstance(result, Tensor) and result.ndim > 1 and 0 in result.stride()
            return result.as_subclass(cls) if is_view and isinstance(arguments[0], cls) else result


def _generator(name: str) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(name.encode()))


def _product(columns: Tensor, gains: Tensor, offsets: Tensor, x: Tensor, expert_ids: Tensor | None = None) -> Tensor:
    # All experts are alike, so that a choice which rounding has tipped changes nothing. The norm lets a layer with
    # small values count as much as any other.
    normed = torch.rms_norm(x, x.shape[-1:], eps=1e-6)
    return normed.gather(1, (columns % x.shape[1]).expand(len(x), -1)).mul_(gains).add_(offsets).tanh_()


def _embedding(phases: Tensor, ids: Tensor) -> Tensor:
    return (ids[:, None] * phases).cos()


def matrix_stand_ins(ref: ParamRef, split: Split | None = None) -> tuple[Product, Lookup]:
    """Returns what stands for the products and the lookups with a matrix, or with a rank's part of it."""
    generator = _generator(ref.name)
    out_features, in_features = ref.linear_shape
    phases = torch.rand(in_features, generator=generator)
    if isinstance(ref.module, torch.nn.Embedding):
        out_features = min(out_features, _MAX_STORED_VALUES)
    if split and split.is_by_outputs and split.is_visible:
        out_features = len(split.kept)
    columns = torch.randint(in_features, (out_features,), generator=generator)
    gains, offsets = torch.rand(2, out_features, generator=generator)
    return partial(_product, columns, gains + 0.25, offsets - 0.25), partial(_embedding, phases)


def _plain_stand_in(ref: ParamRef, split: Split | None) -> Tensor:
    shape = ref.tensor.shape
    generator = _generator(ref.name)
    if len(shape) < 2:
        values = torch.rand(shape, generator=generator) / 2 + 0.25
    elif shape.numel() <= _MAX_STORED_VALUES:
        values = torch.randn(shape, generator=generator) / shape[-1] ** 0.5
    else:
        row = torch.randn(shape[-1], generator=generator) / shape[-1] ** 0.5
        values = row.expand(shape).as_subclass(_Repeated)
    return values[split.kept[0] : split.kept[-1] + 1] if split else values


def put_stand_ins(refs: Sequence[ParamRef], plain_weights: Collection[str], splits: Mapping[str, Split]) -> None:
    """Replaces each of a model's tensors by a stand-in, which depends only on its name and its shape."""
    like = torch.zeros(())
    for ref in refs:
        split = splits.get(ref.name)
        if ref.is_matrix and ref.name not in plain_weights:
            ref.put(Matrix.of(ref, like, *matrix_stand_ins(ref, split)))
        elif not ref.tensor.is_meta and ref.tensor.any():
            continue  # a buffer that follows from the config, such as a causal mask
        elif ref.tensor.is_floating_point():
            ref.put(_plain_stand_in(ref, split))
        elif ref.tensor.is_meta:
            ref.put(torch.zeros_like(ref.tensor, device="cpu"))
