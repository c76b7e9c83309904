"""Sends a model's calls to transformers' attention interface to our code, and serves them from our pages."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.masking_utils import eager_mask

from rollout.kernels.batch import Batch
from rollout.kernels.ops import Ops
from rollout.kernels.specs import AttentionSpec, Weight

WITHOUT_MASKS = "rollout"  # transformers builds no masks for an implementation that has no function for them
WITH_TRACED_MASKS = "rollout_traced"

_HARMLESS_OPTIONS = {"dropout", "position_ids", "use_cache", "cache_position", "is_causal", "logits_to_keep"}
# A name here only lets a layer be paged. Its value must also reach the op, or it would be ignored.
_SUPPORTED_OPTIONS = {"scaling", "sliding_window", "softcap", "s_aux"}
_MAX_HEAD_DIM = 512
_CHECKED_QUERIES = 7


class AttentionCall(NamedTuple):
    """The arguments of the attention interface."""

    query: Tensor  # [samples, num_heads, tokens, head_dim]
    key: Tensor  # [samples, num_kv_heads, tokens, head_dim]
    value: Tensor  # [samples, num_kv_heads, tokens, v_head_dim]
    mask: Any
    options: dict[str, Any]


Attend = Callable[[nn.Module, AttentionCall], Tensor]  # returns [samples, tokens, num_heads, v_head_dim]


class _RedirectedConfig:
    """Is a module's config, but for the attention implementation. Other modules share the config and keep theirs."""

    def __init__(self, config: Any, implementation: str, attend: Attend) -> None:
        self._config = config
        self._attn_implementation = implementation
        self.attend = attend

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._config, name)
        return self._redirected(value) if isinstance(value, PreTrainedConfig) else value

    def get_text_config(self, *arguments: Any, **keywords: Any) -> "_RedirectedConfig":
        return self._redirected(self._config.get_text_config(*arguments, **keywords))

    def _redirected(self, config: Any) -> "_RedirectedConfig":
        return _RedirectedConfig(config, self._attn_implementation, self.attend)


def _attention_interface(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    return module.config.attend(module, AttentionCall(query, key, value, attention_mask, options)), None


def _traced_mask(**settings: Any) -> Any:
    """Builds the mask of eager attention, and notes on it what it was built from."""
    mask = eager_mask(**settings)
    if mask is not None:
        mask.built_from = (settings["mask_function"], mask._version)
    return mask


AttentionInterface.register(WITHOUT_MASKS, _attention_interface)
AttentionInterface.register(WITH_TRACED_MASKS, _attention_interface)
AttentionMaskInterface.register(WITH_TRACED_MASKS, _traced_mask)


def redirect_attention(modules: Iterable[Any], implementation: str, attend: Attend, undo: ExitStack) -> None:
    """Has these modules call `attend`, and build their masks as `implementation` does, until `undo` is closed."""
    for module in modules:
        if hasattr(module, "config"):
            undo.callback(setattr, module, "config", module.config)
            module.config = _RedirectedConfig(module.config, implementation, attend)


def sliding_window(mask: Any, max_positions: int) -> int | None:
    """Works out a traced mask's window, or 0 for full attention. Returns None if the mask is of neither kind."""
    mask_function, version = getattr(mask, "built_from", (None, None))
    if mask_function is None or mask._version != version:
        return None
    zero = torch.tensor(0)  # the first sample and head
    keys = torch.arange(max_positions)
    try:
        window = int(mask_function(zero, zero, keys[-1], keys).sum())
        for query in [*keys[:: max(1, max_positions // _CHECKED_QUERIES)], keys[-2], keys[window % max_positions]]:
            if not torch.equal(mask_function(zero, zero, query, keys), (keys <= query) & (keys > query - window)):
                return None
    except IndexError:  # it looks positions up in a tensor that is as long as the traced sequence
        return None
    return 0 if window == max_positions else window


def paged_spec(call: AttentionCall, window: int | None) -> AttentionSpec | None:
    """Returns the spec with which our attention does what this call asks for, or None if there is none."""
    given = {name for name, value in call.options.items() if value is not None and value is not False}
    if window is None or given - _HARMLESS_OPTIONS - _SUPPORTED_OPTIONS:
        return None
    num_heads = call.query.shape[1]
    num_kv_heads = call.key.shape[1]
    head_dim = max(call.key.shape[3], call.value.shape[3])  # the narrower is padded with zeros
    head_dim += head_dim % 2
    if num_heads % num_kv_heads or call.value.shape[1] != num_kv_heads or head_dim > _MAX_HEAD_DIM:
        return None
    return AttentionSpec(
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        sliding_window=window,
        softcap=float(call.options.get("softcap") or 0),
        has_sinks="s_aux" in given,
    )


class PagedAttention(NamedTuple):
    """Runs attention on the pages of a step's batch."""

    ops: Ops
    batch: Batch
    layers: Sequence[tuple[AttentionSpec, Tensor]]  # each with its cache, in the order of the model's calls
    qkv: Tensor  # [tokens, at least qkv_width]
    output: Tensor  # [tokens, at least output_width]

    def run(self, layer: int, calls: Sequence[AttentionCall], rows: Tensor | slice) -> list[Tensor]:
        """Serves calls that together have all tokens of the step. `rows` are those tokens' rows in the batch."""
        spec, kv_cache = self.layers[layer]
        qkv = self.qkv[:, : spec.qkv_width]
        parts = [_qkv_of(call, spec) for call in calls]
        qkv[rows] = (parts[0] if len(parts) == 1 else torch.cat(parts)).to(qkv.dtype)
        self.ops.store_kv(self.batch, spec, qkv, kv_cache)

        first = calls[0]
        sinks = Weight(first.options["s_aux"].flatten(), (spec.num_heads,)) if spec.has_sinks else None
        output = self.output[:, : spec.output_width]
        self.ops.attend(self.batch, spec, qkv, kv_cache, output, sinks)
        heads = output[rows].unflatten(1, (spec.num_heads, -1))[..., : first.value.shape[3]]
        heads = heads.to(first.query.dtype, copy=True, memory_format=torch.contiguous_format)
        results = heads.split([len(part) for part in parts])
        return [result.unflatten(0, (len(call.query), -1)) for call, result in zip(calls, results, strict=True)]


def _qkv_of(call: AttentionCall, spec: AttentionSpec) -> Tensor:
    """Returns [samples * tokens, qkv_width]."""
    query = call.query
    scaling = call.options.get("scaling") or query.shape[3] ** -0.5
    if not math.isclose(scaling, spec.scale):
        query = query * (scaling / spec.scale)
    heads = []
    for part in (query, call.key, call.value):
        padding = spec.head_dim - part.shape[3]
        heads.append((functional.pad(part, (0, padding)) if padding else part).transpose(1, 2))
    return torch.cat(heads, dim=2).reshape(-1, spec.qkv_width)
