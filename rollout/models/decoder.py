"""The decoder of every native family."""

from typing import NamedTuple, Protocol

from torch import Tensor

from rollout.kernels.specs import Norm
from rollout.models.base import ForwardContext, Model
from rollout.models.config import LayerSpec, ModelConfig
from rollout.models.layers.attention import GroupedQueryAttention
from rollout.models.layers.delta_net import GatedDeltaNet
from rollout.models.layers.embedding import Embedding
from rollout.models.layers.mla import MLAAttention
from rollout.models.layers.mlp import DenseMlp
from rollout.models.layers.mlp_beside_moe import MlpBesideMoE
from rollout.models.layers.moe import MoEBlock
from rollout.models.layers.per_layer_embedding import PerLayerEmbedding, PerLayerInputBlock
from rollout.models.sharding import Shard

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


class Block(Protocol):
    """A layer's token mixer or MLP. Its constructor declares its weights, caches and buffers to the model."""

    def forward(self, ctx: ForwardContext, hidden_states: Tensor, out: Tensor) -> None:
        """Writes this rank's term of the result, which the decoder all-reduces. Both are [tokens, hidden_size]."""


class _Sublayer(NamedTuple):
    """A block, and the parameters of what the decoder does around it."""

    block: Block
    input_norm: str | None  # without one, the block reads the residual itself
    output_norm: str | None = None
    layer_scalar: str | None = None  # multiplies the residual once the block's output is in it
    needs_all_reduce: bool = True  # or each rank writes the whole output


class Decoder(Model):
    """A pre-norm transformer: the embedding, a token mixer and an MLP for each layer, a last norm and the LM head."""

    embedding_name = EMBEDDING
    head_name = HEAD

    def __init__(self, config: ModelConfig, shard: Shard) -> None:
        super().__init__(config, shard)
        hidden_size = config.hidden_size
        vocab_shape = (config.vocab_size, hidden_size)
        self.add_buffers(residual=hidden_size, hidden_states=hidden_size, update=hidden_size)
        self._embedding = Embedding(self, "embedding", EMBEDDING, vocab_shape, config.embedding_scale)
        self._per_layer_embedding = None
        if config.per_layer_embedding:
            self._per_layer_embedding = PerLayerEmbedding(self, config.per_layer_embedding)

        self._sublayers: list[_Sublayer] = []
        for index, layer in enumerate(config.layers):
            self._add_layer(index, layer)
        self._final_norm = self._add_norm("model.norm")

        if config.tie_word_embeddings:
            self._head = "embedding"
            self.layout.aliases[HEAD] = EMBEDDING
            self.layout.adaptable[HEAD] = vocab_shape  # an adapter acts on products, and not on lookups
        else:
            self._head = "head"
            self.add_linear("head", HEAD, vocab_shape, self._embedding.rows)
        self.layout.ignored += config.ignored_weights

    def _add_layer(self, index: int, layer: LayerSpec) -> None:
        config = self.config
        prefix = f"model.layers.{index}"
        sublayers = self._sublayers

        def norm(name: str | None) -> str | None:
            return self._add_norm(f"{prefix}.{name}") if name else None

        input_norm = norm(layer.norms.before_mixer)
        sublayers.append(_Sublayer(self._token_mixer(prefix, layer), input_norm, norm(layer.norms.after_mixer)))

        input_norm = norm(layer.norms.before_mlp)
        mlp = self._mlp(prefix, layer, index)
        needs_all_reduce = not isinstance(mlp, MlpBesideMoE)
        sublayers.append(_Sublayer(mlp, input_norm, norm(layer.norms.after_mlp), needs_all_reduce=needs_all_reduce))

        if config.per_layer_embedding:
            block = PerLayerInputBlock(self, prefix, config.per_layer_embedding.size, index)
            sublayers.append(_Sublayer(block, None, norm("post_per_layer_input_norm"), needs_all_reduce=False))
        if config.has_layer_scalars:
            scalar = f"{prefix}.layer_scalar"
            self.layout.add(scalar, scalar, (1,))
            sublayers[-1] = sublayers[-1]._replace(layer_scalar=scalar)

    def _mlp(self, prefix: str, layer: LayerSpec, index: int) -> Block:
        if layer.moe and not self.config.has_mlp_beside_moe:
            return MoEBlock(self, f"{prefix}.mlp", layer.moe, index)
        mlp = DenseMlp(self, f"{prefix}.mlp", layer.intermediate_size or self.config.intermediate_size)
        return MlpBesideMoE(self, prefix, mlp, MoEBlock(self, prefix, layer.moe, index)) if layer.moe else mlp

    def _token_mixer(self, prefix: str, layer: LayerSpec) -> Block:
        if layer.gated_delta_net:
            return GatedDeltaNet(self, f"{prefix}.linear_attn", layer.gated_delta_net)
        assert layer.attention
        if layer.mla:
            return MLAAttention(self, f"{prefix}.self_attn", layer.attention, layer.mla)
        kv_source = None if layer.kv_source is None else f"model.layers.{layer.kv_source}.self_attn"
        return GroupedQueryAttention(self, f"{prefix}.self_attn", layer.attention, layer.rope_index, kv_source)

    def _add_norm(self, prefix: str) -> str:
        self.layout.add(prefix, f"{prefix}.weight", (self.config.hidden_size,))
        return prefix

    def forward(self, ctx: ForwardContext) -> None:
        residual = ctx.buffers["residual"]  # [tokens, hidden_size], as are the next two
        hidden_states = ctx.buffers["hidden_states"]
        update = ctx.buffers["update"]  # a block's output, which the next norm adds to the residual

        self._embedding.forward(ctx, residual)
        if self._per_layer_embedding:
            self._per_layer_embedding.forward(ctx, residual)
        last = None
        for sublayer in self._sublayers:
            self._add_and_normalize(ctx, last, sublayer.input_norm)
            sublayer.block.forward(ctx, hidden_states if sublayer.input_norm else residual, update)
            if sublayer.needs_all_reduce:
                ctx.all_reduce(update)
            last = sublayer
        self._add_and_normalize(ctx, last, self._final_norm)

    def _add_and_normalize(self, ctx: ForwardContext, last: _Sublayer | None, input_norm: str | None) -> None:
        """Adds the output of `last` to the residual and writes the next block's input, in one op."""
        config = self.config

        def norm(parameter: str | None) -> Norm | None:
            return Norm(ctx.weights[parameter], config.rms_norm_eps, config.zero_centered_norms) if parameter else None

        ctx.ops.rms_norm(
            ctx.batch.rows,
            ctx.buffers["residual"],
            norm(input_norm),
            ctx.buffers["hidden_states"] if input_norm else None,
            update=ctx.buffers["update"] if last else None,
            update_norm=norm(last.output_norm) if last else None,
            layer_scalar=ctx.weights[last.layer_scalar] if last and last.layer_scalar else None,
        )

    def compute_logits(self, ctx: ForwardContext) -> None:
        batch = ctx.batch
        output_states = ctx.buffers["update"]  # [outputs, hidden_size], in a buffer that is free by now
        ctx.ops.take_rows(batch.output_rows, ctx.buffers["hidden_states"], batch.output_sources, output_states)
        ctx.linear(self._head, output_states, ctx.logits, batch.output_rows)  # [outputs, this rank's vocabulary]
        if self.config.logit_softcap:
            ctx.ops.soft_cap(batch.output_rows, ctx.logits, self.config.logit_softcap)


def model_of(config: ModelConfig, shard: Shard) -> Model:
    """Builds a rank's model: the native decoder, or one that runs transformers' code."""
    if config.is_native:
        return Decoder(config, shard)
    # Imported late, as transformers' models take seconds to import.
    from rollout.models.hf_backend.model import TransformersModel

    return TransformersModel(config, shard)
