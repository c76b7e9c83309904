"""Tensor parallelism: which part of the model each rank holds."""

from dataclasses import dataclass, replace

from rollout.kernels.delta_net import DeltaNetSpec
from rollout.kernels.specs import AttentionSpec
from rollout.models.config import LayerSpec, ModelConfig
from rollout.protocol.errors import StartupError


def _part(total: int, index: int, num_parts: int) -> range:
    return range(total * index // num_parts, total * (index + 1) // num_parts)


@dataclass(frozen=True)
class Shard:
    """One rank's place in the TP group, from which its part of every tensor follows."""

    rank: int
    tp_size: int

    def part(self, total: int) -> range:
        """Returns this rank's part of a dimension of `total` rows or columns."""
        return _part(total, self.rank, self.tp_size)

    def parts(self, total: int) -> list[range]:
        """Returns every rank's part of such a dimension."""
        return [_part(total, rank, self.tp_size) for rank in range(self.tp_size)]

    def attention(self, spec: AttentionSpec) -> AttentionSpec:
        """Returns a layer's attention with only the heads that this rank holds."""
        num_kv_heads = spec.num_kv_heads // self._num_kv_parts(spec)
        return replace(spec, num_heads=spec.num_heads // self.tp_size, num_kv_heads=num_kv_heads)

    def delta_net(self, spec: DeltaNetSpec) -> DeltaNetSpec:
        """Returns a layer's Gated DeltaNet with only the heads that this rank holds."""
        num_key_heads = spec.num_key_heads // self.tp_size
        return replace(spec, num_key_heads=num_key_heads, num_value_heads=num_key_heads * spec.group_size)

    def kv_rows(self, spec: AttentionSpec) -> range:
        """Returns this rank's rows of a layer's k_proj and v_proj."""
        num_parts = self._num_kv_parts(spec)
        return _part(spec.num_kv_heads * spec.head_dim, self.rank * num_parts // self.tp_size, num_parts)

    def _num_kv_parts(self, spec: AttentionSpec) -> int:
        return min(self.tp_size, spec.num_kv_heads)  # with fewer KV heads than ranks, neighbours hold the same head


def _why_not(layer: LayerSpec, tp_size: int) -> str | None:
    """Names the heads of a layer that `tp_size` ranks cannot split, if there are any."""
    if spec := layer.attention:
        splits_kv = spec.num_kv_heads % tp_size == 0 or tp_size % spec.num_kv_heads == 0
        if spec.num_heads % tp_size or not splits_kv:
            return f"{spec.num_heads} query and {spec.num_kv_heads} KV heads"
    if (delta_net := layer.gated_delta_net) and delta_net.num_key_heads % tp_size:
        return f"{delta_net.num_key_heads} key heads of linear attention"
    return None


def _why_code_cannot_split(config: ModelConfig, tp_size: int) -> str | None:
    """Says why `tp_size` ranks cannot run a model through transformers' code, if they cannot."""
    assert config.trace
    try:
        config.trace(tp_size)
    except Exception as error:  # of any kind, since the model's own code has been run
        return str(error)
    return None


def usable_tp_sizes(config: ModelConfig) -> list[int]:
    """Returns the sizes that split every layer's heads evenly and leave no rank with an empty matrix."""
    if not config.is_native:
        return [size for size in (1, 2, 4, 8) if not _why_code_cannot_split(config, size)]
    widths = [config.vocab_size, *(spec.num_heads for spec in config.attention_specs)]
    widths += [layer.moe.intermediate_size if layer.moe else config.intermediate_size for layer in config.layers]
    return [size for size in range(1, min(widths) + 1) if not any(_why_not(layer, size) for layer in config.layers)]


def shard_of(config: ModelConfig, rank: int, tp_size: int) -> Shard:
    """Returns a rank's shard, or raises a StartupError if the model cannot be split over `tp_size` ranks."""
    if not config.is_native:
        if cause := _why_code_cannot_split(config, tp_size):
            raise StartupError(f"tp_size={tp_size} cannot split this model: {cause}. Use replicas (dp_size) instead")
        return Shard(rank, tp_size)
    usable = usable_tp_sizes(config)
    if tp_size not in usable:
        reasons = filter(None, (_why_not(layer, tp_size) for layer in config.layers))
        reason = next(reasons, "matrices with so few rows")
        raise StartupError(f"tp_size={tp_size} cannot split {reason}. Sizes that can: {', '.join(map(str, usable))}")
    return Shard(rank, tp_size)
