"""Runs a model's own code on stand-in weights, to learn its structure."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rollout.kernels.specs import AttentionSpec
from rollout.models.hf_backend.attention import (
    WITH_TRACED_MASKS,
    AttentionCall,
    paged_spec,
    redirect_attention,
    sliding_window,
)
from rollout.models.hf_backend.caches import attention_layers
from rollout.models.hf_backend.matrix import Matrix, WeightIsRead
from rollout.models.hf_backend.meta_model import ParamRef, has_experts, stays_float32
from rollout.models.hf_backend.routing import routing_modules, watch_routes
from rollout.models.hf_backend.stand_ins import put_stand_ins
from rollout.models.hf_backend.step_runner import cache_in
from rollout.models.hf_backend.trace import PagedLayers, Routing, Structure

_SHAPE = (2, 7)  # the samples and tokens of a traced call
_MAX_POSITION_OFFSET = 8  # RoBERTa's first position, for one, is row 2 of its table
_DEFAULT_MAX_POSITIONS = 1 << 17  # for a model that has no positions, such as Mamba


def ordinary_tokens(config: Any, shape: tuple[int, ...]) -> Tensor:
    """Returns seeded token ids, none of which has a special meaning in the config."""
    configs = (config, config.get_text_config(decoder=True))
    stated = [value for each in configs for name, value in each.to_dict().items() if re.search("_(id|index)$", name)]
    special = {token for value in stated for token in (value if isinstance(value, list) else [value])}
    ids = torch.tensor([token for token in range(min(configs[1].vocab_size, 64)) if token not in special])
    return ids[torch.randint(len(ids), shape, generator=torch.Generator().manual_seed(0))]


def _prefill(model: Any, token_ids: Tensor) -> dict[str, Any]:
    """Returns the arguments with which the model goes on from these tokens."""
    name, cache = cache_in(model(input_ids=token_ids, use_cache=True))
    return {"input_ids": token_ids[:, :1], "use_cache": True} | ({name: cache} if name else {})


def find_plain_weights(model: Any, refs: Sequence[ParamRef]) -> frozenset[str]:
    """Returns the matrices whose values the model's code reads, as Mamba's does with `dt_proj`."""
    token_ids = ordinary_tokens(model.config, _SHAPE)
    plain = frozenset(ref.name for ref in refs if ref.is_matrix and stays_float32(model, ref.name))
    while True:
        put_stand_ins(refs, plain, {})
        versions = [ref.table[ref.attribute]._version for ref in refs]
        name = _first_weight_read(model, token_ids)
        for ref, version in zip(refs, versions, strict=True):
            if ref.table[ref.attribute]._version != version:
                raise ValueError(f"its forward pass changes {ref.name}")
        if name is None:
            return plain
        # The same weight in every other layer is taken too, which saves a pass for each.
        alike = {id(ref.tensor) for ref in refs if re.sub(r"\d+", "", ref.name) == re.sub(r"\d+", "", name)}
        if not alike:
            raise WeightIsRead(name)
        plain |= {ref.name for ref in refs if id(ref.tensor) in alike}


def _first_weight_read(model: Any, token_ids: Tensor) -> str | None:
    try:
        model(input_ids=token_ids, use_cache=False)
    except WeightIsRead as read:
        return read.name
    try:
        model(**_prefill(model, token_ids))
    except WeightIsRead as read:
        return read.name
    except Exception:  # a cache that does not work only rules out the strategies that use it
        return None
    return None


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module._parameters.get("weight"), Matrix) and not isinstance(module, nn.Embedding)


def _is_rowwise_call(module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any], output: Any) -> bool:
    """Says whether a call had only hidden states, and gave a row for each. Without a cache it can mix no tokens."""
    if has_experts(module):
        return True
    if keywords or len(arguments) != 1 or not torch.is_tensor(arguments[0]) or not arguments[0].is_floating_point():
        return False
    leading = arguments[0].shape[:-1]
    if _is_linear(module) and isinstance(output, Tensor):
        return bool(output.shape[:-1] == leading)
    outputs = [each for each in (output if type(output) is tuple else [output]) if each is not None]
    if leading != _SHAPE or not all(map(torch.is_tensor, outputs)):
        return False
    return all(each.shape[:2] == leading or each.shape[:1] == (math.prod(leading),) for each in outputs)


def _outermost(module: nn.Module, name: str, is_rowwise: dict[nn.Module, bool]) -> Iterator[str]:
    has_weights = any(each._parameters for each in module.modules())
    if has_weights and is_rowwise.get(module, type(module) is nn.Linear):  # an expert may not have been called
        yield name
        return
    for child_name, child in module.named_children():
        yield from _outermost(child, f"{name}.{child_name}".lstrip("."), is_rowwise)


class _ModuleWatcher:
    """Notes what the modules do in one forward pass."""

    def __init__(self, model: nn.Module, undo: ExitStack) -> None:
        self.is_rowwise: dict[nn.Module, bool] = {}
        self.routes: list[tuple[str, Tensor]] = []
        self.table_limits: list[int] = []  # of each embedding that looks like one of positions
        for module in model.modules():
            undo.enter_context(module.register_forward_hook(self._note_call, with_kwargs=True))
            weight = module._parameters.get("weight")
            if isinstance(weight, Matrix) and isinstance(module, nn.Embedding):
                undo.callback(setattr, weight, "look_up", weight.look_up)
                weight.look_up = partial(self._note_lookup, weight.look_up, len(weight))
        for name, module in routing_modules(model).items():
            watch_routes(module, partial(self._note_routes, name), undo)

    def _note_call(self, module: nn.Module, arguments: Any, keywords: Any, output: Any) -> None:
        is_rowwise = _is_rowwise_call(module, arguments, keywords, output)
        self.is_rowwise[module] = is_rowwise and self.is_rowwise.get(module, True)

    def _note_routes(self, name: str, expert_ids: Tensor) -> None:
        self.routes.append((name, expert_ids))

    def _note_lookup(self, look_up: Any, num_rows: int, ids: Tensor) -> Any:
        offsets = ids[: _SHAPE[1]] - torch.arange(_SHAPE[1])[: len(ids)]
        if len(ids) >= _SHAPE[1] and (offsets == offsets[0]).all() and offsets[0] <= _MAX_POSITION_OFFSET:
            self.table_limits.append(num_rows - int(offsets[0]))
        return look_up(ids)


def _routing(model: Any, routes: list[tuple[str, Tensor]]) -> Routing | None:
    """Returns the routing, if each MoE layer ran once and chose equally many experts for every token."""
    names = tuple(name for name, _ in routes)
    shapes = {expert_ids.shape for _, expert_ids in routes}
    if len(set(names)) < len(names) or len(shapes) != 1:
        return None
    num_tokens, top_k = shapes.pop()
    counts = [getattr(model.get_submodule(name), "num_experts", None) for name in names]
    if num_tokens != _SHAPE[0] * _SHAPE[1] or None in counts:
        return None
    return Routing(names, max(filter(None, counts)), top_k)


class _AttentionWatcher:
    """Stands in for the attention interface, and notes which cache layer each call follows."""

    def __init__(self, cache: Any, max_positions: int) -> None:
        self.calls: list[tuple[nn.Module, int | None, AttentionSpec | None]] = []
        self.updated: set[int] = set()
        self._layer: int | None = None
        self._max_positions = max_positions
        self._windows: dict[Any, int | None] = {}  # by mask, which layers of one kind share
        for index, layer in attention_layers(cache).items():
            layer.update = partial(self._update, index, layer.update)

    def _update(self, index: int, update: Any, *arguments: Any, **keywords: Any) -> Any:
        self._layer = index
        self.updated.add(index)
        return update(*arguments, **keywords)

    def attend(self, module: nn.Module, call: AttentionCall) -> Tensor:
        mask = call.mask if torch.is_tensor(call.mask) else None
        if mask not in self._windows:
            self._windows[mask] = sliding_window(mask, self._max_positions)
        self.calls.append((module, self._layer, paged_spec(call, self._windows[mask])))
        samples, num_heads, num_tokens, _ = call.query.shape
        return call.query.new_zeros(samples, num_tokens, num_heads, call.value.shape[3])


def _paged_layers(model: Any, token_ids: Tensor, max_positions: int) -> PagedLayers:
    inputs = _prefill(model, token_ids)
    watcher = _AttentionWatcher(cache_in(inputs)[1], max_positions)
    with ExitStack() as undo:
        redirect_attention(model.modules(), WITH_TRACED_MASKS, watcher.attend, undo)
        model(**inputs)

    # A module and a cache layer are paged in all of their calls or in none.
    unpaged: set[Any] = set()
    for _ in range(2):
        for module, layer, spec in watcher.calls:
            if spec is None or module in unpaged or layer in unpaged:
                unpaged |= {module, layer}
    calls = [(module, layer, spec) for module, layer, spec in watcher.calls if spec and module not in unpaged]
    modules = {module for module, _, _ in calls}
    layers = frozenset(layer for _, layer, _ in calls if layer is not None)
    return PagedLayers(
        specs=tuple(spec for _, _, spec in calls),
        modules=tuple(name for name, module in model.named_modules() if module in modules),
        cache_layers=layers,
        is_all=not unpaged and layers == watcher.updated,
    )


def _max_positions(config: Any, stated: int, table_limits: list[int]) -> int:
    """Returns the longest sequence whose positions the model has, and whose keys do not depend on its length."""
    stated = stated or getattr(config, "max_seq_len", 0) or getattr(config, "max_target_positions", 0)
    limits = [stated if stated and stated > 0 else _DEFAULT_MAX_POSITIONS, *table_limits]
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *rope.values()):  # it may be given by the type of layer
        if isinstance(each, dict) and each.get("rope_type") == "longrope":
            limits.append(each["original_max_position_embeddings"])
    return min(limits)


def find_structure(model: Any, plain_weights: frozenset[str], stated_positions: int) -> Structure:
    """Returns the structure of a model that has stand-in weights."""
    token_ids = ordinary_tokens(model.config, _SHAPE)
    with ExitStack() as undo:
        watcher = _ModuleWatcher(model, undo)
        logits = model(input_ids=token_ids, use_cache=False).logits
    max_positions = _max_positions(model.config.get_text_config(decoder=True), stated_positions, watcher.table_limits)
    paged = PagedLayers()
    with suppress(Exception):  # of any kind, from code that does not know our attention implementation
        paged = _paged_layers(model, token_ids, max_positions)
    return Structure(
        plain_weights=plain_weights,
        rowwise_modules=tuple(_outermost(model, "", watcher.is_rowwise)),
        paged=paged,
        routing=_routing(model, watcher.routes),
        vocab_size=logits.shape[-1],
        max_positions=max_positions,
    )
