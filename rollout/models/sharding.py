"""One rank's part of the model, and where each checkpoint tensor lands in it."""

from dataclasses import dataclass

from rollout.kernels.interface import Heads
from rollout.models.config import ModelConfig
from rollout.protocol.errors import StartupError
from rollout.weights.layout import Layout

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class Shard:
    rank: int
    heads: Heads
    query_rows: range
    kv_rows: range
    mlp_rows: range
    vocab_rows: list[range]  # of every rank


def _part(total: int, index: int, parts: int) -> range:
    return range(total * index // parts, total * (index + 1) // parts)


def _divides(config: ModelConfig, ranks: int) -> bool:
    heads = config.heads
    kv_divides = heads.kv % ranks == 0 or ranks % heads.kv == 0
    return heads.query % ranks == 0 and kv_divides and ranks <= min(config.mlp_size, config.vocab_size)


def usable_tp_sizes(config: ModelConfig) -> list[int]:
    return [ranks for ranks in range(1, config.heads.query + 1) if _divides(config, ranks)]


def shard_of(config: ModelConfig, rank: int, ranks: int) -> Shard:
    heads = config.heads
    if not _divides(config, ranks):
        raise StartupError(
            f"tp_size={ranks} cannot split {heads.query} query and {heads.kv} KV heads. "
            f"Sizes that can: {', '.join(map(str, usable_tp_sizes(config)))}"
        )
    kv_parts = min(ranks, heads.kv)  # with fewer KV heads than ranks, neighbours hold the same head
    return Shard(
        rank=rank,
        heads=Heads(heads.query // ranks, heads.kv // kv_parts, heads.size),
        query_rows=_part(heads.query * heads.size, rank, ranks),
        kv_rows=_part(heads.kv * heads.size, rank * kv_parts // ranks, kv_parts),
        mlp_rows=_part(config.mlp_size, rank, ranks),
        vocab_rows=[_part(config.vocab_size, index, ranks) for index in range(ranks)],
    )


def layout_of(config: ModelConfig, shard: Shard) -> Layout:
    layout, hidden, heads = Layout(), config.hidden_size, config.heads
    queries, keys, vocab_rows = heads.query * heads.size, heads.kv * heads.size, shard.vocab_rows[shard.rank]

    def linear(
        parameter: str, name: str, shape: tuple[int, int], bias: bool, rows: range | None, columns: range | None = None
    ) -> None:
        layout.add(parameter, f"{name}.weight", shape, rows, columns)
        if bias:
            layout.add(f"{parameter}_bias", f"{name}.bias", shape[:1], rows)

    layout.add("embedding", EMBEDDING, (config.vocab_size, hidden), vocab_rows)
    for layer in range(len(config.windows)):
        block = f"model.layers.{layer}"
        attention, mlp = f"{block}.self_attn", f"{block}.mlp"
        layout.add(f"{layer}.attention_norm", f"{block}.input_layernorm.weight", (hidden,))
        linear(f"{layer}.qkv", f"{attention}.q_proj", (queries, hidden), config.qkv_bias, shard.query_rows)
        for name in ("k_proj", "v_proj"):
            linear(f"{layer}.qkv", f"{attention}.{name}", (keys, hidden), config.qkv_bias, shard.kv_rows)
        for name in ("q_norm", "k_norm") if config.qk_norm else ():
            layout.add(f"{layer}.{name}", f"{attention}.{name}.weight", (heads.size,))
        linear(f"{layer}.output", f"{attention}.o_proj", (hidden, queries), config.output_bias, None, shard.query_rows)
        layout.add(f"{layer}.mlp_norm", f"{block}.post_attention_layernorm.weight", (hidden,))
        for name in ("gate_proj", "up_proj"):
            linear(f"{layer}.gate_up", f"{mlp}.{name}", (config.mlp_size, hidden), config.mlp_bias, shard.mlp_rows)
        linear(f"{layer}.down", f"{mlp}.down_proj", (hidden, config.mlp_size), config.mlp_bias, None, shard.mlp_rows)
    layout.add("final_norm", "model.norm.weight", (hidden,))
    if config.tied:
        layout.aliases[HEAD] = EMBEDDING
    else:
        layout.add("head", HEAD, (config.vocab_size, hidden), vocab_rows)
    return layout
