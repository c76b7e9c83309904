"""Grouped-query attention (GQA), which includes multi-head and multi-query attention."""

import re
from dataclasses import replace

from torch import Tensor

from rollout.kernels.specs import SIGMOID, AttentionSpec
from rollout.models.base import ForwardContext, Model
from rollout.protocol.sync_commands import Whole


class GroupedQueryAttention:
    """Attention with RoPE, optional QK-norm and the options of its `AttentionSpec`. Ranks split its heads.

    With `spec.is_kv_shared`, `kv_source` is the prefix of the earlier layer whose cache it reads.
    """

    def __init__(
        self, model: Model, prefix: str, spec: AttentionSpec, rope_index: int = 0, kv_source: str | None = None
    ) -> None:
        assert spec.is_kv_shared == (kv_source is not None), prefix
        config = model.config
        shard = model.shard
        self._prefix = prefix
        self._config = config
        self._spec = shard.attention(spec)
        self._rope_index = rope_index
        self._cache_name = kv_source or prefix
        self._adds_output_bias = shard.rank == 0  # or the all-reduce would count it once for each rank

        self._add_qkv_proj(model, spec)
        if config.qk_norm:
            model.layout.add(f"{prefix}.q_norm", f"{prefix}.q_norm.weight", (spec.head_dim,))
            if not spec.is_kv_shared:
                model.layout.add(f"{prefix}.k_norm", f"{prefix}.k_norm.weight", (spec.head_dim,))
        if spec.has_sinks:
            model.layout.add(f"{prefix}.sinks", f"{prefix}.sinks", (spec.num_heads,), shard.part(spec.num_heads))
        o_proj = f"{prefix}.o_proj"
        o_shape = (config.hidden_size, spec.q_width)
        model.add_linear(o_proj, f"{o_proj}.weight", o_shape, columns=shard.part(spec.q_width), bias=config.output_bias)

        if kv_source:
            self._spec = replace(self._spec, cache_group=model.kv_caches[kv_source].cache_group)
            # Checkpoints and older versions of transformers have these all the same.
            model.layout.ignored.append(rf"^{re.escape(prefix)}\.(k_proj|v_proj|k_norm)\.")
        else:
            self._spec = model.add_kv_cache(prefix, self._spec)
        model.add_buffers(qkv=self._spec.qkv_width, attn_output=self._spec.output_width)

    def _add_qkv_proj(self, model: Model, spec: AttentionSpec) -> None:
        """Stacks this rank's rows of those of q_proj, k_proj and v_proj that the layer has."""
        config = model.config
        prefix = self._prefix
        q_size = spec.num_heads * spec.query_stride
        kv_size = spec.num_kv_heads * spec.head_dim
        sizes = {"q": q_size}
        if not spec.is_kv_shared:
            sizes |= dict.fromkeys("k" if spec.keys_as_values else "kv", kv_size)
        if config.has_fused_projections:
            fused_name = f"{prefix}.qkv_proj.weight"
            names = [f"{fused_name}[{part}]" for part in sizes]
            model.layout.wholes[fused_name] = Whole((sum(sizes.values()), config.hidden_size), names)
        else:
            names = [f"{prefix}.{part}_proj.weight" for part in sizes]
        for name, (part, size) in zip(names, sizes.items(), strict=True):
            rows = model.shard.part(q_size) if part == "q" else model.shard.kv_rows(spec)
            model.add_linear(f"{prefix}.qkv_proj", name, (size, config.hidden_size), rows, bias=config.qkv_bias)

    def forward(self, ctx: ForwardContext, hidden_states: Tensor, out: Tensor) -> None:
        prefix = self._prefix
        spec = self._spec
        config = self._config
        kv_cache = ctx.kv_caches[self._cache_name]

        qkv = ctx.buffers["qkv"][:, : spec.qkv_width]
        ctx.linear(f"{prefix}.qkv_proj", hidden_states, qkv[:, spec.query_column :])
        qk_norms = None
        if config.qk_norm:
            qk_norms = (ctx.weights[f"{prefix}.q_norm"], ctx.weights.get(f"{prefix}.k_norm"))
        cos_sin = ctx.rope_tables[self._rope_index]
        eps = config.rms_norm_eps
        ctx.ops.rotate_and_store(ctx.batch, spec, qkv, qk_norms, eps, cos_sin, kv_cache, config.zero_centered_norms)

        attn_output = ctx.buffers["attn_output"][:, : spec.output_width]  # [tokens, num_heads * head_dim]
        ctx.ops.attend(ctx.batch, spec, qkv, kv_cache, attn_output, ctx.weights.get(f"{prefix}.sinks"))
        if spec.has_output_gate:
            ctx.ops.gated_activation(ctx.batch.rows, SIGMOID, spec.output_gates(qkv), attn_output, attn_output)
        ctx.linear(f"{prefix}.o_proj", attn_output, out, add_bias=self._adds_output_bias)
