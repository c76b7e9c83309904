"""Multi-head latent attention (MLA), as in DeepSeek-V3."""

from torch import Tensor

from rollout.kernels.specs import AttentionSpec, Norm
from rollout.models.base import ForwardContext, Model
from rollout.models.config import MLAConfig
from rollout.protocol.sync_commands import Whole

_LATENT_NORM_EPS = 1e-6  # whatever the config's is


class MLAAttention:
    """MLA in its absorbed form, which caches one latent vector a token for all heads.

    `kv_b_proj` is never applied to the cache. Its key part (W_UK) takes each head's query into the latent space, and
    its value part (W_UV) takes each head's result out of it. The attention op therefore sees one KV head, whose
    `head_dim` is kv_lora_rank + qk_rope_head_dim. Ranks split the query heads, and each has the whole cache.
    """

    def __init__(self, model: Model, prefix: str, spec: AttentionSpec, mla: MLAConfig) -> None:
        config = model.config
        shard = model.shard
        self._prefix = prefix
        self._mla = mla
        self._spec = shard.attention(spec)
        self._adds_output_bias = shard.rank == 0  # or the all-reduce would count it once for each rank

        hidden_size = config.hidden_size
        q_size = spec.num_heads * (mla.qk_nope_head_dim + config.rope.rotary_dim)
        q_rows = shard.part(q_size)
        if mla.q_lora_rank:
            q_a_shape = (mla.q_lora_rank, hidden_size)
            model.add_linear(f"{prefix}.q_a_proj", f"{prefix}.q_a_proj.weight", q_a_shape, bias=config.qkv_bias)
            model.layout.add(f"{prefix}.q_a_layernorm", f"{prefix}.q_a_layernorm.weight", (mla.q_lora_rank,))
            model.add_linear(f"{prefix}.q_proj", f"{prefix}.q_b_proj.weight", (q_size, mla.q_lora_rank), q_rows)
        else:
            model.add_linear(f"{prefix}.q_proj", f"{prefix}.q_proj.weight", (q_size, hidden_size), q_rows)

        kv_a_name = f"{prefix}.kv_a_proj_with_mqa.weight"
        model.add_linear(f"{prefix}.kv_a_proj", kv_a_name, (spec.head_dim, hidden_size), bias=config.qkv_bias)
        model.layout.add(f"{prefix}.kv_a_layernorm", f"{prefix}.kv_a_layernorm.weight", (spec.kv_lora_rank,))
        self._add_kv_b_proj(model, spec)

        v_size = spec.num_heads * mla.v_head_dim
        v_rows = shard.part(v_size)
        self._v_width = len(v_rows)
        o_proj = f"{prefix}.o_proj"
        model.add_linear(o_proj, f"{o_proj}.weight", (hidden_size, v_size), columns=v_rows, bias=config.output_bias)

        self._spec = model.add_kv_cache(prefix, self._spec)
        model.add_buffers(q_latent=mla.q_lora_rank or 1, q=len(q_rows), v=len(v_rows))
        model.add_buffers(qkv=self._spec.qkv_width, attn_output=self._spec.output_width)

    def _add_kv_b_proj(self, model: Model, spec: AttentionSpec) -> None:
        """Cuts `kv_b_proj` into two stacks, with a matrix for each of this rank's heads.

        One of W_UK is [kv_lora_rank, qk_nope_head_dim], and one of W_UV is [v_head_dim, kv_lora_rank].
        """
        layout = model.layout
        name = f"{self._prefix}.kv_b_proj.weight"
        w_uk = f"{self._prefix}.w_uk"
        w_uv = f"{self._prefix}.w_uv"
        key_shape = (self._mla.qk_nope_head_dim, spec.kv_lora_rank)
        value_shape = (self._mla.v_head_dim, spec.kv_lora_rank)
        own_heads = model.shard.part(spec.num_heads)
        parts = []
        for head in range(spec.num_heads):
            key_part = f"{name}[key {head}]"
            value_part = f"{name}[value {head}]"
            parts += [key_part, value_part]
            rows = None if head in own_heads else range(0)
            layout.add(w_uk, key_part, key_shape, rows, transposed=True)
            layout.add(w_uv, value_part, value_shape, rows)
            if head in own_heads:
                layout.end_group(w_uk)
                layout.end_group(w_uv)
        num_rows = spec.num_heads * (self._mla.qk_nope_head_dim + self._mla.v_head_dim)
        layout.wholes[name] = Whole((num_rows, spec.kv_lora_rank), parts)

    def forward(self, ctx: ForwardContext, hidden_states: Tensor, out: Tensor) -> None:
        spec = self._spec
        kv_cache = ctx.kv_caches[self._prefix]

        qkv = ctx.buffers["qkv"][:, : spec.qkv_width]
        heads = qkv.unflatten(1, (-1, spec.head_dim))  # [tokens, num_heads + 1, kv_lora_rank + qk_rope_head_dim]
        self._write_key(ctx, hidden_states, heads[:, -1:])
        self._write_queries(ctx, hidden_states, heads[:, :-1])
        ctx.ops.store_kv(ctx.batch, spec, qkv, kv_cache)

        attn_output = ctx.buffers["attn_output"][:, : spec.output_width]
        ctx.ops.attend(ctx.batch, spec, qkv, kv_cache, attn_output)

        v = ctx.buffers["v"][:, : self._v_width]
        latent_heads = attn_output.unflatten(1, (spec.num_heads, -1))  # [tokens, num_heads, kv_lora_rank]
        v_heads = v.unflatten(1, (spec.num_heads, -1))  # [tokens, num_heads, v_head_dim]
        ctx.ops.grouped_linear(ctx.batch.rows, latent_heads, ctx.weights[f"{self._prefix}.w_uv"], None, v_heads)
        ctx.linear(f"{self._prefix}.o_proj", v, out, add_bias=self._adds_output_bias)

    def _write_key(self, ctx: ForwardContext, hidden_states: Tensor, key: Tensor) -> None:
        """Fills `key`, which is [tokens, 1, kv_lora_rank + qk_rope_head_dim]."""
        kv_lora_rank = self._spec.kv_lora_rank
        kv_latent = ctx.linear(f"{self._prefix}.kv_a_proj", hidden_states, key[:, 0])[:, :kv_lora_rank]
        norm = Norm(ctx.weights[f"{self._prefix}.kv_a_layernorm"], _LATENT_NORM_EPS)
        ctx.ops.rms_norm(ctx.batch.rows, kv_latent, norm, kv_latent)
        k_rope = key[..., kv_lora_rank:]
        ctx.ops.rotate(ctx.batch, k_rope, ctx.cos_sin, self._mla.rope_interleave, k_rope)

    def _write_queries(self, ctx: ForwardContext, hidden_states: Tensor, queries: Tensor) -> None:
        """Fills `queries`, which is [tokens, num_heads, kv_lora_rank + qk_rope_head_dim]."""
        prefix = self._prefix
        mla = self._mla
        kv_lora_rank = self._spec.kv_lora_rank
        x = hidden_states
        if mla.q_lora_rank:
            x = ctx.linear(f"{prefix}.q_a_proj", x, ctx.buffers["q_latent"])  # [tokens, q_lora_rank]
            ctx.ops.rms_norm(ctx.batch.rows, x, Norm(ctx.weights[f"{prefix}.q_a_layernorm"], _LATENT_NORM_EPS), x)
        q = ctx.linear(f"{prefix}.q_proj", x, ctx.buffers["q"]).unflatten(1, (self._spec.num_heads, -1))
        q_nope = q[..., : mla.qk_nope_head_dim]  # [tokens, num_heads, qk_nope_head_dim]
        q_rope = q[..., mla.qk_nope_head_dim :]  # [tokens, num_heads, qk_rope_head_dim]
        ctx.ops.grouped_linear(ctx.batch.rows, q_nope, ctx.weights[f"{prefix}.w_uk"], None, queries[..., :kv_lora_rank])
        ctx.ops.rotate(ctx.batch, q_rope, ctx.cos_sin, mla.rope_interleave, queries[..., kv_lora_rank:])
