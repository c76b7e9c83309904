"""The decoder of every native family."""

from typing import NamedTuple, Protocol

from torch import Tensor

from rollout.models.base import ForwardContext, Model
from rollout.models.config import LayerSpec, ModelConfig
from rollout.models.layers.attention import GroupedQueryAttention
from rollout.models.layers.mla import MLAAttention
from rollout.models.layers.mlp import DenseMlp
from rollout.models.layers.moe import MoEBlock
from rollout.models.sharding import Shard

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


class Block(Protocol):
    """A layer's token mixer or MLP. Its constructor declares its weights, caches and buffers to the model."""

    def forward(self, ctx: ForwardContext, hidden_states: Tensor, out: Tensor) -> None:
        """Writes this rank's term of the result, which the decoder then all-reduces. Both are [tokens, hidden_size]."""


class _NormedBlock(NamedTuple):
    norm: str  # the parameter of the RMSNorm before it
    block: Block


class Decoder(Model):
    """A pre-norm transformer: the embedding, attention and an MLP for each layer, a last norm and the LM head."""

    embedding_name = EMBEDDING
    head_name = HEAD

    def __init__(self, config: ModelConfig, shard: Shard) -> None:
        super().__init__(config, shard)
        hidden_size = config.hidden_size
        vocab_shape = (config.vocab_size, hidden_size)
        self._vocab_rows = shard.part(config.vocab_size)
        self.add_buffers(residual=hidden_size, hidden_states=hidden_size, update=hidden_size)
        self.layout.add("embedding", EMBEDDING, vocab_shape, self._vocab_rows)

        self._blocks: list[_NormedBlock] = []
        for index, layer in enumerate(config.layers):
            self._add_layer(index, layer)
        self._final_norm = self._add_norm("model.norm")

        if config.tie_word_embeddings:
            self._head = "embedding"
            self.layout.aliases[HEAD] = EMBEDDING
            self.layout.adaptable[HEAD] = vocab_shape  # an adapter acts on products, and not on lookups
        else:
            self._head = "head"
            self.add_linear("head", HEAD, vocab_shape, self._vocab_rows)
        if config.has_mtp_layer:  # only training uses it
            self.layout.ignored.append(rf"^model\.layers\.{config.num_layers}\.")

    def _add_layer(self, index: int, layer: LayerSpec) -> None:
        prefix = f"model.layers.{index}"
        block: Block

        norm = self._add_norm(f"{prefix}.input_layernorm")
        self._blocks.append(_NormedBlock(norm, self._token_mixer(prefix, layer)))

        norm = self._add_norm(f"{prefix}.post_attention_layernorm")
        if layer.moe:
            block = MoEBlock(self, f"{prefix}.mlp", layer.moe, index)
        else:
            block = DenseMlp(self, f"{prefix}.mlp", self.config.intermediate_size)
        self._blocks.append(_NormedBlock(norm, block))

    def _token_mixer(self, prefix: str, layer: LayerSpec) -> Block:
        assert layer.attention
        if layer.mla:
            return MLAAttention(self, f"{prefix}.self_attn", layer.attention, layer.mla)
        return GroupedQueryAttention(self, f"{prefix}.self_attn", layer.attention)

    def _add_norm(self, prefix: str) -> str:
        self.layout.add(prefix, f"{prefix}.weight", (self.config.hidden_size,))
        return prefix

    def forward(self, ctx: ForwardContext) -> None:
        ops = ctx.ops
        batch = ctx.batch
        eps = self.config.rms_norm_eps
        residual = ctx.buffers["residual"]  # [tokens, hidden_size], as are the next two
        hidden_states = ctx.buffers["hidden_states"]
        update = ctx.buffers["update"]  # a block's output, which the next norm adds to the residual

        ops.embed(batch, ctx.weights["embedding"], self._vocab_rows.start, residual)
        ctx.all_reduce(residual)
        for index, (norm, block) in enumerate(self._blocks):
            last_update = update if index > 0 else None
            ops.add_rms_norm(batch.rows, residual, last_update, ctx.weights[norm], eps, hidden_states)
            block.forward(ctx, hidden_states, update)
            ctx.all_reduce(update)
        ops.add_rms_norm(batch.rows, residual, update, ctx.weights[self._final_norm], eps, hidden_states)

    def compute_logits(self, ctx: ForwardContext) -> None:
        batch = ctx.batch
        output_states = ctx.buffers["update"]  # [outputs, hidden_size], in a buffer that is free by now
        ctx.ops.take_rows(batch.output_rows, ctx.buffers["hidden_states"], batch.output_sources, output_states)
        ctx.linear(self._head, output_states, ctx.logits, batch.output_rows)  # [outputs, this rank's vocabulary]


def model_of(config: ModelConfig, shard: Shard) -> Model:
    """Builds a rank's model: the native decoder, or one that runs transformers' code."""
    if config.is_native:
        return Decoder(config, shard)
    # Imported late, as transformers' models take seconds to import.
    from rollout.models.hf_backend.model import TransformersModel

    return TransformersModel(config, shard)
