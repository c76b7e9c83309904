"""Takes the place of a weight in transformers' code, and hands the products and lookups with it to our code."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from rollout.models.hf_backend.meta_model import ParamRef

# Takes [rows, in_features] to [rows, out_features]. A stack of experts is also given each row's expert, as [rows].
Product = Callable[..., Tensor]
Lookup = Callable[[Tensor], Tensor]  # takes [rows] of ids to [rows, embedding_dim]


class WeightIsRead(Exception):
    """The model's code needs the values of a weight, which must therefore be kept as a plain tensor."""

    def __init__(self, name: str) -> None:
        super().__init__(f"it reads the values of {name}")
        self.name = name


class Matrix(Tensor):
    """Stands for a weight that is kept in the kernels' own layout. Only its shape, dtype and device can be read."""

    ref: ParamRef
    project: Product
    look_up: Lookup

    @staticmethod
    def of(ref: ParamRef, like: Tensor, project: Product, look_up: Lookup) -> "Matrix":
        """Returns a stand-in for the tensor of `ref`, with the dtype and the device of `like`."""
        matrix = like.new_full((), torch.nan).expand(ref.tensor.shape).as_subclass(Matrix)
        matrix.ref = ref
        matrix.project = project
        matrix.look_up = look_up
        return matrix

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Takes [..., in_features] to [..., out_features]."""
        product = self.project(x.reshape(-1, x.shape[-1]))
        product = product.view(*x.shape[:-1], product.shape[-1])
        return product if bias is None else product.add_(bias)

    def bmm(self, x: Tensor) -> Tensor:
        """Takes [experts, rows, in_features] through each expert, into [experts, rows, out_features].

        Llama 4 gives every expert every token, times a score that is 0 for most. Those rows need no product.
        """
        experts, rows = x.any(dim=-1).nonzero(as_tuple=True)
        product = self.project(x[experts, rows], experts)
        return product.new_zeros(*x.shape[:2], product.shape[1]).index_put_((experts, rows), product)

    @property
    def T(self) -> Any:  # type: ignore[override]
        return _Transpose(self)

    def __getitem__(self, index: Any) -> Any:
        if not (self.ref.is_experts and torch.is_tensor(index) and index.ndim == 1):
            raise WeightIsRead(self.ref.name)
        return _ChosenExperts(self, index)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if function is functional.linear and isinstance(arguments[1], cls):
            return arguments[1].linear(arguments[0], *arguments[2:], **keywords)
        if function is torch.addmm and isinstance(arguments[2], cls) and arguments[2].ref.is_transposed:
            bias, x, matrix = arguments
            return matrix.linear(x, bias, **keywords)
        if function is torch.bmm and isinstance(arguments[1], cls) and arguments[1].ref.is_transposed:
            return arguments[1].bmm(arguments[0], **keywords)
        if function is functional.embedding and isinstance(arguments[1], cls):
            ids, matrix = arguments[:2]
            return matrix.look_up(ids.flatten()).unflatten(0, ids.shape)

        with torch._C.DisableTorchFunctionSubclass():
            result = function(*arguments, **keywords)
        results = result if isinstance(result, tuple) else [result]
        matrices = [each for each in (*arguments, *keywords.values()) if isinstance(each, cls)]
        if any(map(torch.is_tensor, results)):
            raise WeightIsRead(matrices[0].ref.name if matrices else "a list of weights")
        return result


class _View:
    """Stands for a view of a `Matrix` that serves for one kind of product, and for nothing else."""

    def __init__(self, matrix: Matrix) -> None:
        self.matrix = matrix

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else WeightIsRead(self.matrix.ref.name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Tensor:
        view = next(each for each in arguments if isinstance(each, _View))
        product = None if keywords else view.product(function.__name__, *arguments[:2])
        if product is None:
            raise WeightIsRead(view.matrix.ref.name)
        return product

    def product(self, function: str, left: Any, right: Any = None) -> Tensor | None:
        """Returns the result of a torch function of two operands, or None if it is not this view's product."""
        raise NotImplementedError


class _Transpose(_View):
    """Stands for `weight.T`."""

    def product(self, function: str, left: Any, right: Any = None) -> Tensor | None:
        if function in ("matmul", "__matmul__") and right is self and not self.matrix.ref.is_transposed:
            return self.matrix.linear(left)
        return None


class _ChosenExperts(_View):
    """Stands for `weight[expert_ids]`, a matrix for each row, which is never gathered."""

    def __init__(self, matrix: Matrix, expert_ids: Tensor) -> None:
        super().__init__(matrix)
        self._expert_ids = expert_ids

    def product(self, function: str, left: Any, right: Any = None) -> Tensor | None:
        if function != "bmm":
            return None
        if right is self and self.matrix.ref.is_transposed:
            return self.matrix.project(left.squeeze(1), self._expert_ids).unsqueeze(1)
        if left is self and not self.matrix.ref.is_transposed:
            return self.matrix.project(right.squeeze(2), self._expert_ids).unsqueeze(2)
        return None
