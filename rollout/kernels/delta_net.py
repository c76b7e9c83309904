"""What `Ops.gated_delta_net` is told, and its definition in plain torch."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rollout.kernels.batch import Batch
from rollout.kernels.specs import Weight

CHUNK_ROWS = 32  # of the chunked form, which a GPU uses for prefill
L2_NORM_EPS = 1e-6  # as in transformers, whatever the config's epsilon is
_ROW_ALIGNMENT = 16


class Section(NamedTuple):
    """Where one of q, k, v, z, b and a lies in a row of the input projections."""

    start: int
    stride: int  # from one key head's columns to the next one's
    width: int  # of a key head's columns, which for all but q and k are those of its value heads


@dataclass(frozen=True)
class DeltaNetSpec:
    """The sizes of a Gated DeltaNet layer. Each key head serves `group_size` adjacent value heads."""

    num_key_heads: int
    num_value_heads: int
    key_head_dim: int
    value_head_dim: int
    conv_kernel_size: int
    interleaved: bool = False  # the projections give q, k, v and z for one key head after another, and then so b and a

    @property
    def group_size(self) -> int:
        return self.num_value_heads // self.num_key_heads

    @property
    def key_dim(self) -> int:
        return self.num_key_heads * self.key_head_dim

    @property
    def value_dim(self) -> int:
        return self.num_value_heads * self.value_head_dim

    @property
    def conv_dim(self) -> int:
        """How many channels the convolution has: all the queries, then the keys, then the values."""
        return 2 * self.key_dim + self.value_dim

    @property
    def projected_width(self) -> int:
        """The room for a token's projections. A GPU has its fast loads only for rows that are aligned."""
        width = self.conv_dim + self.value_dim + 2 * self.num_value_heads
        return width + -width % _ROW_ALIGNMENT

    @property
    def workspace_width(self) -> int:
        """The room for a token's convolved channels, and for its row of two matrices of each head's chunk."""
        return self.conv_dim + 2 * self.num_value_heads * CHUNK_ROWS

    @property
    def conv_state_shape(self) -> tuple[int, int]:
        """The convolution's last inputs, oldest first."""
        return self.conv_kernel_size - 1, self.conv_dim

    @property
    def recurrent_state_shape(self) -> tuple[int, int, int]:
        """A matrix for each value head. Only the backend that wrote it knows the order of its values."""
        return self.num_value_heads, self.value_head_dim, self.key_head_dim

    @property
    def sections(self) -> list[Section]:
        """The places of q, k, v, z, b and a."""
        values = self.group_size * self.value_head_dim
        qkvz = [self.key_head_dim, self.key_head_dim, values, values]
        ba = [self.group_size, self.group_size]
        projections = [qkvz, ba] if self.interleaved else [[width] for width in qkvz + ba]
        sections = []
        start = 0
        for widths in projections:
            offsets = itertools.accumulate(widths, initial=start)
            sections += [Section(offset, sum(widths), width) for offset, width in zip(offsets, widths, strict=False)]
            start += self.num_key_heads * sum(widths)
        return sections


class DeltaNetWeights(NamedTuple):
    """The small weights of a Gated DeltaNet layer, which are all float32 vectors."""

    conv: Weight  # [conv_dim * conv_kernel_size]: each channel's taps, from the oldest input's to the newest one's
    a_log: Weight  # [num_value_heads]
    dt_bias: Weight  # [num_value_heads]
    norm: Weight  # [value_head_dim]


def _l2_norm(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_NORM_EPS)


def reference_gated_delta_net(
    batch: Batch,
    spec: DeltaNetSpec,
    projected: Tensor,
    weights: DeltaNetWeights,
    eps: float,
    conv_states: Tensor,
    recurrent_states: Tensor,
    out: Tensor,
) -> None:
    """Does what `Ops.gated_delta_net` does, one token at a time."""
    heads = torch.arange(spec.num_key_heads, device=out.device)[:, None]
    columns = [
        start + heads * stride + torch.arange(width, device=out.device) for start, stride, width in spec.sections
    ]
    qkv_columns = torch.cat([section.flatten() for section in columns[:3]])
    z_columns, b_columns, a_columns = (section.flatten() for section in columns[3:])
    taps = weights.conv.plain.view(spec.conv_dim, -1).T
    targets = batch.state_targets[: batch.rows].tolist()

    for first_row, num_rows, source, _ in batch.run_table[: batch.runs].tolist():
        history = conv_states[source] if source >= 0 else conv_states.new_zeros(spec.conv_state_shape)
        state = recurrent_states[source] if source >= 0 else recurrent_states.new_zeros(spec.recurrent_state_shape)
        for row in range(first_row, first_row + num_rows):
            x = projected[row].float()
            window = torch.cat([history, x[None, qkv_columns]])
            history = window[1:]
            q, k, v = functional.silu((window * taps).sum(0)).split([spec.key_dim, spec.key_dim, spec.value_dim])
            q, k = (
                _l2_norm(each.view(spec.num_key_heads, 1, -1)).repeat_interleave(spec.group_size, 0) for each in (q, k)
            )
            v = v.view(spec.num_value_heads, -1)

            log_decay = -weights.a_log.plain.exp() * functional.softplus(x[a_columns] + weights.dt_bias.plain)
            state = state * log_decay.exp()[:, None, None]
            delta = x[b_columns].sigmoid()[:, None] * (v - (state * k).sum(-1))
            state = state + delta[..., None] * k
            output = (state * q).sum(-1) * spec.key_head_dim**-0.5

            normed = functional.rms_norm(output, (spec.value_head_dim,), weights.norm.plain, eps)
            out[row] = normed.flatten() * functional.silu(x[z_columns])
            if targets[row] >= 0:
                conv_states[targets[row]] = history
                recurrent_states[targets[row]] = state
