"""Runs transformers' own modelling code on our weights, matrix products and paged attention."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from rollout.kernels.batch import RowCount
from rollout.kernels.specs import AttentionSpec
from rollout.models.base import ForwardContext, Model
from rollout.models.config import ModelConfig
from rollout.models.hf_backend.meta_model import (
    ParamRef,
    build_meta_model,
    experts_on_disk,
    logits_of,
    param_refs,
    renamed_on_disk,
)
from rollout.models.layers.experts import packed_experts
from rollout.models.sharding import Shard
from rollout.protocol.sync_commands import Whole

_row_count = functools.cache(RowCount)


def _project(ctx: ForwardContext, parameter: str, x: Tensor) -> Tensor:
    """Multiplies [rows, in_features] by a matrix, into a new [rows, out_features]."""
    like = ctx.buffers["qkv"]
    out = like.new_empty(len(x), ctx.weights[parameter].shape[0])
    return ctx.linear(parameter, x.to(like.dtype).contiguous(), out, _row_count(like.device, len(x)))


def _look_up(ctx: ForwardContext, parameter: str, ids: Tensor) -> Tensor:
    """Looks [rows] of ids up in an embedding, into a new [rows, embedding_dim]."""
    like = ctx.buffers["qkv"]
    table = ctx.weights[parameter]
    batch = dataclasses.replace(ctx.batch, rows=_row_count(like.device, len(ids)), tokens=ids.int().contiguous())
    out = like.new_empty(len(ids), table.shape[1])
    ctx.ops.embed(batch, table, 0, out)
    return out


class TransformersModel(Model):
    """A model of no native family, on a single rank.

    It owns a transformers model without values, and points that model's tensors at the weights of the context that
    it was last given. The model runner's thread runs it.
    """

    is_recordable = False

    def __init__(self, config: ModelConfig, shard: Shard) -> None:
        super().__init__(config, shard)
        self._model = build_meta_model(config.transformers_config, self._attend)
        self._refs: list[tuple[ParamRef, str]] = []  # each with its parameter
        self._packed: dict[str, list[str]] = {}  # tensors of experts, each with its parts
        self._ctx: ForwardContext | None = None
        self._layers_left: Iterator[tuple[str, AttentionSpec]] = iter(())  # of the forward pass that is running

        weight_names = {module: f"{name}.weight" for name, module in self._model.named_modules()}
        self.head_name = weight_names[self._model.get_output_embeddings()]
        self.embedding_name = weight_names[self._model.get_input_embeddings()]
        self._add_weights()
        self._add_names_on_disk()
        self._add_ignored_names()
        for index, layer in enumerate(config.layers):
            self.add_kv_cache(f"layers.{index}", layer.attention)
            self.add_buffers(qkv=layer.attention.qkv_width, attn_output=layer.attention.output_width)

    def _add_weights(self) -> None:
        first_names: dict[int, str] = {}  # by the tensor's id, as a tied tensor has several names
        for ref in param_refs(self._model):
            first_name = first_names.setdefault(id(ref.tensor), ref.name)
            self._refs.append((ref, first_name))
            if ref.name != first_name:
                self._add_alias(ref, first_name)
            elif ref.is_matrix:
                self._add_matrix(ref)
            else:
                self._add_plain_tensor(ref)

    def _add_alias(self, ref: ParamRef, first_name: str) -> None:
        self.layout.aliases[ref.name] = first_name
        self.layout.adaptable.pop(first_name, None)
        if ref.is_matrix and ref.table is self._model.get_output_embeddings()._parameters:
            # An adapter acts on products, and not on lookups, so a tied head can have its own.
            self.layout.adaptable[ref.name] = (ref.tensor.shape[0], ref.tensor.shape[1])

    def _add_matrix(self, ref: ParamRef) -> None:
        self.layout.add(ref.name, ref.name, tuple(ref.tensor.shape), transposed=ref.is_transposed)
        module = self._model.get_submodule(ref.name.rpartition(".")[0])
        is_embedding = "embed" in type(module).__name__.lower()
        if not is_embedding:
            self.layout.adaptable[ref.name] = ref.linear_shape

    def _add_plain_tensor(self, ref: ParamRef) -> None:
        """Declares a tensor that the model's code reads itself. It is stored as vectors, which stay in order."""
        shape = tuple(ref.tensor.shape)
        self.layout.precisions[ref.name] = "activation"
        parts = self._add_expert_parts(ref.name, shape) or [ref.name]
        for part in parts:
            self.layout.add(ref.name, part, (math.prod(shape) // len(parts),))
        if len(shape) != 1:
            self.layout.wholes[ref.name] = Whole(shape, parts)

    def _add_expert_parts(self, name: str, shape: tuple[int, ...]) -> list[str]:
        """Lets packed experts also arrive one weight at a time. Returns those weights: none for any other tensor."""
        prefix, _, projection = name.rpartition(".")
        if not prefix.endswith(".experts") or len(shape) != 3:
            return []
        if projection == "gate_up_proj":
            intermediate_size = shape[1] // 2
            hidden_size = shape[2]
            part_shape = (intermediate_size, hidden_size)
        elif projection == "down_proj":
            _, hidden_size, intermediate_size = shape
            part_shape = (hidden_size, intermediate_size)
        else:
            return []
        parts = packed_experts(prefix, shape[0], intermediate_size, hidden_size)[name].parts
        self._packed[name] = parts
        for part in parts:
            self.layout.wholes[part] = Whole(part_shape, [part])
        return parts

    def _add_names_on_disk(self) -> None:
        model = self._model
        layout = self.layout
        # GPT-2's checkpoints lack the base model's prefix.
        unprefixed = {name.removeprefix(f"{model.base_model_prefix}."): name for name in layout.places}
        names = unprefixed | renamed_on_disk(model) | experts_on_disk(model, self._packed)
        for name_on_disk, name in names.items():
            if name_on_disk not in layout.places and name not in layout.aliases:
                layout.wholes[name_on_disk] = layout.wholes.get(name) or Whole(layout.places[name].shape, [name])

    def _add_ignored_names(self) -> None:
        # Sorted, because replicas compare their schemas.
        self.layout.ignored += sorted(self._model._keys_to_ignore_on_load_unexpected or ())
        computed = {name for module in self._model.modules() for name in module._non_persistent_buffers_set}
        self.layout.ignored += [rf"\.{re.escape(name)}$" for name in sorted(computed)]

    def forward(self, ctx: ForwardContext) -> None:
        if ctx is not self._ctx:
            self._bind(ctx)
        batch = ctx.batch
        self._layers_left = iter(self.kv_caches.items())
        token_ids = batch.token_ids().clamp(min=0)  # [tokens]
        output_rows = batch.output_sources[: batch.output_rows]  # [outputs]
        ctx.logits[: len(output_rows)] = logits_of(self._model, token_ids, batch.positions[: batch.rows], output_rows)

    def compute_logits(self, ctx: ForwardContext) -> None:
        """Does nothing, since transformers' code has computed them in `forward`."""

    def _bind(self, ctx: ForwardContext) -> None:
        """Points the model's tensors at the context's weights, and moves its computed buffers to their device."""
        self._ctx = ctx
        like = ctx.buffers["qkv"]
        for module in self._model.modules():
            for name in module._non_persistent_buffers_set:
                buffer = module._buffers.get(name)
                if buffer is not None:
                    module._buffers[name] = buffer.to(like.device)
        for ref, parameter in self._refs:
            if ref.is_matrix:
                project = functools.partial(_project, ctx, parameter)
                look_up = functools.partial(_look_up, ctx, parameter)
                ref.put_matrix(like, project, look_up)
            else:
                ref.put(ctx.weights[parameter].data.view(ref.tensor.shape))

    def _attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: None,
        scaling: float | None = None,
        **_: Any,
    ) -> tuple[Tensor, None]:
        """Is transformers' attention interface: [1, heads, tokens, head_dim] to [1, tokens, num_heads, head_dim]."""
        ctx = self._ctx
        assert ctx
        cache_name, spec = next(self._layers_left)
        kv_cache = ctx.kv_caches[cache_name]
        num_tokens = query.shape[2]
        if scaling is not None and not math.isclose(scaling, spec.scale):
            query = query * (scaling / spec.scale)

        qkv = ctx.buffers["qkv"][:, : spec.qkv_width]
        heads = qkv[:num_tokens].unflatten(1, (-1, spec.head_dim))  # [tokens, num_heads + 2 * num_kv_heads, head_dim]
        targets = heads.split([spec.num_heads, spec.num_kv_heads, spec.num_kv_heads], dim=1)
        for target, source in zip(targets, (query, key, value), strict=True):
            target.copy_(source[0].transpose(0, 1))
        ctx.ops.store_kv(ctx.batch, spec, qkv, kv_cache)

        attn_output = ctx.buffers["attn_output"][:, : spec.output_width]
        ctx.ops.attend(ctx.batch, spec, qkv, kv_cache, attn_output)
        return attn_output[None, :num_tokens].unflatten(2, (-1, spec.head_dim)).clone(), None
