"""Copies, stacks and measures transformers' caches, without knowing their classes.

A cache is any tree of objects, dicts and lists. Its tensors of two or more dimensions have a row for each sample.
"""

import copy
import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.cache_utils import CacheLayerMixin

_SCALARS = (bool, int, float, str, type(None))


class Rows(NamedTuple):
    """Adjacent samples of one of several caches."""

    cache: int
    start: int
    stop: int | None


def _is_container(node: Any) -> bool:
    return hasattr(node, "__dict__") and not isinstance(node, Tensor | PreTrainedConfig) and not callable(node)


def stack(nodes: Sequence[Any], rows: Sequence[Rows]) -> Any:
    """Returns a new cache with these samples of caches of one `signature`. It shares no tensor with them."""
    first = nodes[0]
    if isinstance(first, _SCALARS):
        return first
    if isinstance(first, Tensor):
        if first.ndim < 2:
            return first.clone()
        return torch.cat([nodes[cache][start:stop] for cache, start, stop in rows])
    if isinstance(first, list | tuple):
        return type(first)(stack(items, rows) for items in zip(*nodes, strict=True))
    if isinstance(first, dict):
        result = copy.copy(first)
        result.update({key: stack([node[key] for node in nodes], rows) for key in first})
        return result
    if _is_container(first):
        result = copy.copy(first)
        vars(result).update(stack([vars(node) for node in nodes], rows))
        return result
    return first


def _leaves(node: Any, found: list[Any]) -> list[Any]:
    """Appends a cache's tensors, scalars and keys to `found`."""
    if isinstance(node, (*_SCALARS, Tensor)):
        found.append(node)
    elif isinstance(node, list | tuple):
        for item in node:
            _leaves(item, found)
    elif isinstance(node, dict):
        found.extend(node)
        _leaves(list(node.values()), found)
    elif _is_container(node):
        _leaves(vars(node), found)
    return found


def signature(cache: Any) -> str:
    """Returns what caches must agree in to be stacked: the shapes of a sample's tensors, and all scalars."""
    return str([leaf.shape[1:] if isinstance(leaf, Tensor) else leaf for leaf in _leaves(cache, [])])


def num_bytes(cache: Any) -> int:
    """Returns the size of a cache's tensors."""
    return sum(leaf.nbytes for leaf in _leaves(cache, []) if isinstance(leaf, Tensor))


def _layers(cache: Any) -> list[Any]:
    return getattr(getattr(cache, "self_attention_cache", cache), "layers", [])


def attention_layers(cache: Any) -> dict[int, Any]:
    """Returns the layers of a cache that keep the keys and values of self-attention, by their index."""
    return {index: layer for index, layer in enumerate(_layers(cache)) if isinstance(layer, CacheLayerMixin)}


class _PagedLayer:
    """Is mixed into a cache layer whose keys and values are in our pages. It hands new ones on, and counts them."""

    length = 0

    def __init_subclass__(cls) -> None:
        """Keeps the mixed class out of transformers' table of cache layers."""

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.length += key_states.shape[-2]
        return key_states, value_states

    def get_seq_length(self) -> int:
        return self.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.length + query_length, 0


@functools.cache
def _paged(layer_class: type) -> type:
    return type(f"Paged{layer_class.__name__}", (_PagedLayer, layer_class), {})


def mark_paged(cache: Any, paged_layers: Collection[int], length: int) -> None:
    """Makes these layers of a cache keep no keys and values, and report that they have `length` tokens."""
    layers = _layers(cache)
    for index in paged_layers if layers else ():
        if not isinstance(layers[index], _PagedLayer):
            paged: Any = object.__new__(_paged(layers[index].__class__))
            vars(paged).update(vars(layers[index]), keys=None, values=None, cumulative_length=0)
            layers[index] = paged
        layers[index].length = length
