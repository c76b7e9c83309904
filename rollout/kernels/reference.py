"""Every op in plain torch, on any device: the definition that the tuned kernels are tested against."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rollout.kernels.batch import PAGE_TOKENS, Batch, RowCount
from rollout.kernels.checked_copy import reference_copy
from rollout.kernels.delta_net import DeltaNetSpec, DeltaNetWeights, reference_gated_delta_net
from rollout.kernels.gumbel import NUM_BINS, uniform
from rollout.kernels.lora import LoraFactors, LowRank
from rollout.kernels.ops import Ops
from rollout.kernels.packed_masks import HEAD_WORDS, LISTED_IDS
from rollout.kernels.specs import (
    MAX_SEEN,
    NO_PLACEHOLDERS,
    PLAIN_EXPERTS,
    Activation,
    ActivationKind,
    AttentionSpec,
    Draw,
    ExpertSpec,
    Norm,
    Placeholders,
    RouterSpec,
    SamplerTables,
    Weight,
)


def _rms_norm(x: Tensor, norm: Norm) -> Tensor:
    weight = (norm.weight.plain.float() + norm.offset) * norm.scale
    parts = x.float().unflatten(-1, (-1, len(weight)))
    return functional.rms_norm(parts, weight.shape, weight, norm.eps).flatten(-2).to(x.dtype)


def gated(activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
    """Returns the activation of `gate` and `up`."""
    if activation.kind == ActivationKind.SILU:
        return functional.silu(gate) * up
    gate = gate.double()  # torch's last bit depends on a value's place in its tensor
    if activation.kind == ActivationKind.GELU_TANH:
        return torch.nn.functional.gelu(gate, approximate="tanh").to(up.dtype) * up
    if activation.kind == ActivationKind.SIGMOID:
        return gate.sigmoid().to(up.dtype) * up
    gate = gate.clamp(max=activation.limit)
    up = up.clamp(-activation.limit, activation.limit)
    return (gate * (activation.alpha * gate).sigmoid()).to(up.dtype) * (up + 1)


def _rows_by_policy(update: LowRank, rows: slice) -> Iterator[tuple[LoraFactors, Tensor]]:
    """Yields each adapter's factors, and which of these rows are its policy's."""
    policies = update.policies[rows if update.token_rows is None else update.token_rows[rows]]
    for policy, factors in update.lora.factors.items():
        yield factors, policies == policy


def _with_update(product: Tensor, update: LowRank | None, pairs: slice, matrix: int) -> Tensor:
    """Adds LoRA's update to the product of some pairs with one matrix of a stack."""
    for factors, is_own in _rows_by_policy(update, pairs) if update else ():
        assert update
        values = update.values[pairs, : factors.total_rank][is_own].to(product.dtype)
        up = factors.ups[0].weight.plain.split(factors.total_rank, dim=1)[matrix]
        product[is_own] += functional.linear(values, up.to(product.dtype))
    return product


def _soft_capped(x: Tensor, cap: float) -> Tensor:
    return cap * (x.double() / cap).tanh()


def _attention(
    spec: AttentionSpec, query: Tensor, key: Tensor, value: Tensor, is_visible: Tensor, sinks: Weight | None
) -> Tensor:
    """Returns [num_heads, rows, v_head_dim]. Heads come first in each operand, and `is_visible` is [rows, context]."""
    if not spec.softcap and not sinks:  # torch's own needs no memory for the scores
        return functional.scaled_dot_product_attention(query, key, value, is_visible, scale=spec.scale, enable_gqa=True)
    heads_per_kv = spec.num_heads // spec.num_kv_heads
    scores = query.double() @ key.double().repeat_interleave(heads_per_kv, 0).mT * spec.scale
    if spec.softcap:
        scores = _soft_capped(scores, spec.softcap)
    scores = scores.masked_fill(~is_visible, -math.inf)
    log_total = scores.logsumexp(2, keepdim=True)
    if sinks:
        log_total = log_total.logaddexp(sinks.plain.double()[:, None, None])
    return ((scores - log_total).exp() @ value.double().repeat_interleave(heads_per_kv, 0)).to(query.dtype)


def _pages(kv_cache: Tensor, spec: AttentionSpec) -> Tensor:
    """Views a cache as [num_pages, 2, PAGE_TOKENS, num_kv_heads, head_dim]. With MLA the 2 is a 1."""
    return kv_cache.view(-1, spec.num_cached_heads // spec.num_kv_heads, PAGE_TOKENS, spec.num_kv_heads, spec.head_dim)


def _angles(batch: Batch, cos_sin: Tensor) -> Tensor:
    """Returns each token's row of `cos_sin`."""
    return cos_sin[batch.positions[: batch.rows] + batch.angle_offsets[batch.slots[: batch.rows]]]


def _rotated(x: Tensor, cos_sin: Tensor) -> Tensor:
    """Rotates [tokens, heads, rotary_dim] by [tokens, rotary_dim], pairing each number with one of the other half."""
    cos, sin = cos_sin[:, None].chunk(2, dim=-1)
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def _adjusted_logits(logits: Tensor, draw: list[float], tables: SamplerTables) -> Tensor:
    """Returns [vocab_size] logits after the biases and the penalties."""
    slot = int(draw[Draw.SLOT])
    num_biases = int(draw[Draw.NUM_BIASES])
    logits = logits.index_add(0, tables.bias_ids[slot, :num_biases], tables.biases[slot, :num_biases].double())
    seen = tables.seen[slot].double()
    penalised = torch.where(logits > 0, logits / draw[Draw.PENALTY], logits * draw[Draw.PENALTY])
    logits = torch.where(seen > 0, penalised, logits)
    penalised = logits - (seen - 1) * draw[Draw.FREQUENCY_PENALTY] - draw[Draw.PRESENCE_PENALTY]
    return torch.where(seen > 1, penalised, logits)


def _filtered_logprobs(logits: Tensor, temperature: float, top_k: int, top_p: float, min_p: float) -> Tensor:
    """Returns the [vocab_size] logprobs that a token is drawn from, with -inf for those that are filtered out."""
    if temperature == 0:
        return logits.log_softmax(0)
    scores = (logits - logits.max()) / temperature
    if 0 < top_k < len(scores):
        scores[scores < scores.topk(top_k).values[-1]] = -math.inf
    if top_p < 1:
        ordered = scores.sort(descending=True).values
        short_of_p = int((ordered.softmax(0).cumsum(0)[:-1] < top_p).sum())
        scores[scores < ordered[short_of_p]] = -math.inf
    if min_p > 0:
        scores[scores < math.log(min_p)] = -math.inf
    return scores.log_softmax(0)


def _gumbel_max(weights: np.ndarray, key: float, indices: np.ndarray) -> int:
    uniforms = uniform(np.array([key], np.uint64), indices.astype(np.uint64))
    return int((weights / -np.log(uniforms)).argmax())


def _pick_token(logprobs: Tensor, logits: Tensor, draw: list[float]) -> int:
    if draw[Draw.FORCED] >= 0:
        return int(draw[Draw.FORCED])
    if draw[Draw.TEMPERATURE] == 0:
        return int(logits.argmax())
    weights = logprobs.exp().cpu().numpy()
    ids = np.arange(len(weights))
    bin_weights = np.bincount(ids % NUM_BINS, weights)
    drawn_bin = _gumbel_max(bin_weights, draw[Draw.NOISE_KEY], ids[:NUM_BINS])
    members = ids[drawn_bin::NUM_BINS]
    return int(members[_gumbel_max(weights[members], draw[Draw.NOISE_KEY], NUM_BINS + members)])


class PlainLayout(Ops):
    """Keeps a matrix's rows in order, and a page as [2, PAGE_TOKENS, num_kv_heads, head_dim]."""

    def row_stride(self, columns: int) -> int:
        return columns

    def weight_values(self, shape: tuple[int, ...], dtype: torch.dtype) -> int:
        return math.prod(shape)

    def page_values(self, spec: AttentionSpec) -> int:
        return PAGE_TOKENS * spec.kv_width

    def write_columns(self, weight: Weight, first_row: int, first_column: int, values: Tensor) -> None:
        weight.plain[first_row:, first_column:][: values.shape[1], : len(values)] = values.T

    def copy_rows(self, source: Weight, target: Weight, first_row: int, num_rows: int) -> None:
        target.plain[first_row : first_row + num_rows] = source.plain[first_row : first_row + num_rows]


class ReferenceOps(PlainLayout):
    """The slow backend behind `kernels="reference"` and the self-check."""

    def write_rows(
        self, weight: Weight, first_row: int, values: Tensor, first_index: int, index_stride: int, copy_stats: Tensor
    ) -> None:
        target = weight.plain[first_row : first_row + len(values)]
        reference_copy(values, target, first_index, index_stride, copy_stats)

    def embed(
        self,
        batch: Batch,
        table: Weight,
        first_token: int,
        out: Tensor,
        scale: float = 1.0,
        placeholders: Placeholders = NO_PLACEHOLDERS,
    ) -> None:
        token_ids = batch.token_ids()
        for placeholder in (placeholders.image, placeholders.video, placeholders.audio):
            token_ids = token_ids.masked_fill(token_ids == placeholder, placeholders.token)
        local_ids = token_ids - first_token
        nearest_ids = local_ids.clamp(0, table.shape[0] - 1)
        is_in_table = local_ids == nearest_ids
        out[: batch.rows] = table.plain[nearest_ids].to(out.dtype) * is_in_table[:, None] * scale

    def linear(self, num_rows: RowCount, x: Tensor, weight: Weight, bias: Weight | None, out: Tensor) -> None:
        offset = None if bias is None else bias.plain.to(out.dtype)
        out[:num_rows] = functional.linear(x[:num_rows].to(out.dtype), weight.plain.to(out.dtype), offset)

    def add_lora(self, num_rows: RowCount, x: Tensor, update: LowRank, out: Tensor) -> None:
        for factors, is_own in _rows_by_policy(update, slice(int(num_rows))):
            values = functional.linear(x[:num_rows][is_own], factors.down.plain.to(x.dtype)).to(out.dtype)
            for inputs, up, outputs in factors.ups:
                out[:num_rows, outputs][is_own] += functional.linear(values[:, inputs], up.plain.to(out.dtype))

    def grouped_lora_down(
        self, num_pairs: RowCount, x: Tensor, offsets: Tensor, source_rows: Tensor | None, update: LowRank
    ) -> None:
        for expert in range(len(offsets) - 1):
            pairs = slice(*offsets[expert : expert + 2].tolist())
            inputs = x[pairs] if source_rows is None else x[source_rows[pairs]]
            for factors, is_own in _rows_by_policy(update, pairs):
                down = factors.down.plain.split(factors.total_rank)[expert].to(x.dtype)
                update.values[pairs, : factors.total_rank][is_own] = functional.linear(inputs[is_own], down).float()

    def grouped_linear(
        self,
        num_rows: RowCount,
        x: Tensor,
        weight: Weight,
        offsets: Tensor | None,
        out: Tensor,
        source_rows: Tensor | None = None,
        bias: Weight | None = None,
        update: LowRank | None = None,
    ) -> None:
        num_groups = x.shape[1] if offsets is None else len(offsets) - 1
        for group, padded_matrix in enumerate(weight.plain.chunk(num_groups)):
            matrix = padded_matrix[: out.shape[-1]].to(out.dtype)
            if offsets is None:
                out[:num_rows, group] = functional.linear(x[:num_rows, group], matrix)
                continue
            pairs = slice(*offsets[group : group + 2].tolist())
            inputs = x[pairs] if source_rows is None else x[source_rows[pairs]]
            offset = bias.plain.view(num_groups, -1)[group].to(out.dtype) if bias else None
            out[pairs] = _with_update(functional.linear(inputs, matrix, offset), update, pairs, group)

    def grouped_gate_up(
        self,
        num_pairs: RowCount,
        x: Tensor,
        source_rows: Tensor,
        weight: Weight,
        offsets: Tensor,
        out: Tensor,
        spec: ExpertSpec = PLAIN_EXPERTS,
        bias: Weight | None = None,
        update: LowRank | None = None,
    ) -> None:
        num_experts = len(offsets) - 1

        def gate_and_up(rows: Tensor) -> list[Tensor]:
            halves = (rows[::2], rows[1::2]) if spec.is_interleaved else rows.chunk(2)
            return [half[: out.shape[1]].to(out.dtype) for half in halves]

        for expert, padded_matrices in enumerate(weight.plain.chunk(num_experts)):
            pairs = slice(*offsets[expert : expert + 2].tolist())
            inputs = x[source_rows[pairs]]
            biases = gate_and_up(bias.plain.view(num_experts, -1)[expert]) if bias else [None, None]
            gate, up = (
                _with_update(functional.linear(inputs, matrix, biases[index]), update, pairs, 2 * expert + index)
                for index, matrix in enumerate(gate_and_up(padded_matrices))
            )
            out[pairs] = gated(spec.activation, gate, up)

    def select_experts(
        self,
        num_tokens: RowCount,
        spec: RouterSpec,
        router_logits: Tensor,
        score_bias: Weight | None,
        topk_ids: Tensor,
        topk_weights: Tensor,
        logit_bias: Weight | None = None,
        expert_scales: Weight | None = None,
    ) -> None:
        logits = router_logits[:num_tokens] + logit_bias.plain if logit_bias else router_logits[:num_tokens]
        if score_bias:
            scores = logits.sigmoid()
            biased_scores = scores + score_bias.plain
        else:
            scores = logits.softmax(1)
            biased_scores = scores
        by_group = biased_scores.unflatten(1, (spec.num_groups, -1))  # [tokens, num_groups, experts of a group]
        if spec.num_groups > 1:
            group_scores = by_group.topk(spec.group_score_experts).values.sum(2)
            left_out = group_scores.topk(spec.num_groups - spec.topk_groups, largest=False).indices
            by_group[torch.arange(len(by_group))[:, None], left_out] = -math.inf
        best = by_group.flatten(1).topk(spec.top_k).indices  # [tokens, top_k]
        best_scores = scores.gather(1, best)
        total = best_scores.sum(1, keepdim=True) + 1e-20 if spec.renormalize else 1
        topk_ids[:num_tokens] = best
        topk_weights[:num_tokens] = spec.routed_scaling_factor * best_scores / total
        if expert_scales:
            topk_weights[:num_tokens] *= expert_scales.plain[best]

    def sort_by_expert(
        self,
        num_tokens: RowCount,
        topk_ids: Tensor,
        expert_offsets: Tensor,
        source_rows: Tensor,
        sorted_rows: Tensor,
    ) -> None:
        sorted_experts, order = topk_ids[:num_tokens].flatten().sort(stable=True)
        expert_offsets.copy_(torch.searchsorted(sorted_experts, torch.arange(len(expert_offsets), device=self.device)))
        source_rows[: len(order)] = order // topk_ids.shape[1]
        sorted_rows[: len(order)] = order.argsort()

    def combine(
        self,
        num_tokens: RowCount,
        expert_outputs: Tensor,
        sorted_rows: Tensor,
        topk_weights: Tensor,
        shared_gate: Tensor | None,
        out: Tensor,
        add: bool,
    ) -> None:
        by_token = expert_outputs[sorted_rows.view(topk_weights.shape)[:num_tokens]]  # [tokens, top_k, hidden_size]
        total = (by_token * topk_weights[:num_tokens, :, None]).sum(1)
        if add:
            gate = 1 if shared_gate is None else shared_gate[:num_tokens].sigmoid()
            total = total + out[:num_tokens] * gate
        out[:num_tokens] = total

    def rms_norm(
        self,
        num_rows: RowCount,
        x: Tensor,
        norm: Norm | None,
        out: Tensor | None,
        update: Tensor | None = None,
        update_norm: Norm | None = None,
        layer_scalar: Weight | None = None,
    ) -> None:
        x = x[:num_rows]
        if update is not None:
            x += _rms_norm(update[:num_rows], update_norm) if update_norm else update[:num_rows]
            if layer_scalar:
                x *= layer_scalar.plain
        if norm and out is not None:
            out[:num_rows] = _rms_norm(x, norm)

    def gated_activation(
        self, num_rows: RowCount, activation: Activation, gate: Tensor, up: Tensor, out: Tensor
    ) -> None:
        out[:num_rows] = gated(activation, gate[:num_rows].flatten(1), up[:num_rows])

    def soft_cap(self, num_rows: RowCount, x: Tensor, cap: float) -> None:
        x[:num_rows] = _soft_capped(x[:num_rows], cap)

    def take_rows(self, num_rows: RowCount, x: Tensor, sources: Tensor, out: Tensor) -> None:
        out[:num_rows] = x[sources[:num_rows]]

    def rotate(self, batch: Batch, x: Tensor, cos_sin: Tensor, interleaved: bool, out: Tensor) -> None:
        num_tokens = batch.rows
        order = torch.arange(x.shape[2], device=self.device)
        if interleaved:
            order = order.view(-1, 2).T.flatten()  # the even columns, then the odd ones
        out[:num_tokens, :, order] = _rotated(x[:num_tokens, :, order], _angles(batch, cos_sin)).to(out.dtype)

    def rotate_and_store(
        self,
        batch: Batch,
        spec: AttentionSpec,
        qkv: Tensor,
        qk_norms: tuple[Weight, Weight | None] | None,
        eps: float,
        cos_sin: Tensor | None,
        kv_cache: Tensor,
        zero_centered: bool = False,
    ) -> None:
        positions = batch.positions[: batch.rows]
        qkv = qkv[: batch.rows]
        q_norm, k_norm = qk_norms or (None, None)

        def heads_at(column: int, num_heads: int, stride: int = spec.head_dim) -> Tensor:
            return qkv[:, column : column + num_heads * stride].unflatten(1, (num_heads, stride))[..., : spec.head_dim]

        def prepared(x: Tensor, weight: Weight | None) -> Tensor:
            x = _rms_norm(x, Norm(weight, eps, zero_centered)) if weight else x.clone()
            if cos_sin is not None:
                rotary = x[..., : cos_sin.shape[1]]
                rotary.copy_(_rotated(rotary, _angles(batch, cos_sin)))
            return x

        query = heads_at(spec.query_column, spec.num_heads, spec.query_stride)
        qkv[:, : spec.q_width] = prepared(query, q_norm).flatten(1)
        if spec.is_kv_shared:
            return
        key = prepared(heads_at(spec.key_column, spec.num_kv_heads), k_norm)
        value = heads_at(spec.value_column, spec.num_kv_heads)
        if spec.has_value_norm:
            value = functional.rms_norm(value.float(), (spec.head_dim,), None, eps).to(value.dtype)
        kv = torch.stack([key] if spec.is_mla else [key, value], dim=1)
        pages = batch.page_table_of(spec)[batch.slots[: batch.rows], positions // PAGE_TOKENS]
        _pages(kv_cache, spec)[pages, :, positions % PAGE_TOKENS] = kv

    def attend(
        self, batch: Batch, spec: AttentionSpec, qkv: Tensor, kv_cache: Tensor, out: Tensor, sinks: Weight | None = None
    ) -> None:
        slots = batch.slots[: batch.rows]
        for slot in slots.unique().tolist():
            rows = (slots == slot).nonzero()[:, 0]
            positions = batch.positions[rows]
            stop = int(positions.max()) + 1
            window = spec.sliding_window or stop
            context = torch.arange(max(0, int(positions.min()) + 1 - window), stop, device=self.device)
            pages = batch.page_table_of(spec)[slot, context // PAGE_TOKENS]
            kv = _pages(kv_cache, spec)[pages, :, context % PAGE_TOKENS]
            key = kv[:, 0].transpose(0, 1)  # [num_kv_heads, context, head_dim]
            value = kv[:, -1, :, : spec.v_head_dim].transpose(0, 1)  # [num_kv_heads, context, v_head_dim]
            query = qkv[rows, : spec.q_width].unflatten(1, (spec.num_heads, -1)).transpose(0, 1)
            distance = positions[:, None] - context  # [rows, context]
            is_visible = (distance >= 0) & (distance < window)
            out[rows] = _attention(spec, query, key, value, is_visible, sinks).transpose(0, 1).flatten(1)

    def gated_delta_net(
        self,
        batch: Batch,
        spec: DeltaNetSpec,
        projected: Tensor,
        weights: DeltaNetWeights,
        eps: float,
        conv_states: Tensor,
        recurrent_states: Tensor,
        workspace: Tensor,
        out: Tensor,
    ) -> None:
        reference_gated_delta_net(batch, spec, projected, weights, eps, conv_states, recurrent_states, out)

    def sample(
        self,
        num_rows: RowCount,
        logits: Tensor,
        draws: Tensor,
        tables: SamplerTables,
        tokens: Tensor,
        logprobs: Tensor,
        entropies: Tensor,
    ) -> None:
        for row, draw in enumerate(draws[:num_rows].tolist()):
            scores = _adjusted_logits(logits[row].double(), draw, tables)
            if not scores.isfinite().all():
                tokens[row] = -1
                continue
            temperature = draw[Draw.TEMPERATURE]
            unfiltered = _filtered_logprobs(scores, temperature, top_k=0, top_p=1, min_p=0)
            entropies[row] = torch.special.entr(unfiltered.exp()).sum()
            if draw[Draw.ALLOWED]:
                ids = torch.arange(len(scores), device=scores.device)
                words = tables.allowed[int(draw[Draw.ALLOWED]) - 1]
                scores = scores.where((words[ids // 32] >> ids % 32) & 1 == 1, -math.inf)
            filters = (int(draw[Draw.TOP_K]), draw[Draw.TOP_P], draw[Draw.MIN_P])
            distribution = _filtered_logprobs(scores, temperature, *filters)
            token = _pick_token(distribution, scores, draw)
            tokens[row] = token
            logprobs[row] = (unfiltered if draw[Draw.UNFILTERED] else distribution)[token]
            if draw[Draw.PENALTY] != 1 or draw[Draw.PRESENCE_PENALTY] or draw[Draw.FREQUENCY_PENALTY]:
                seen = tables.seen[int(draw[Draw.SLOT])]
                seen[token] = seen[token].clamp(1, MAX_SEEN - 1) + 1
            if draw[Draw.UNFILTERED]:
                is_kept = (scores if draw[Draw.KEEP_LOGPROBS] > 1 else distribution) > -math.inf
                distribution = unfiltered.where(is_kept, -math.inf)
            if draw[Draw.KEEP_LOGPROBS]:
                logits[row] = distribution

    def pack_masks(self, logprobs: Tensor, rows: Tensor, out: Tensor) -> None:
        for row, packed in zip(rows.tolist(), out, strict=True):
            ids = (logprobs[row] > -math.inf).nonzero()[:, 0].int()
            listed = ids[:LISTED_IDS]
            packed[0] = len(ids)
            packed[1 : 1 + len(listed)] = listed
            packed[HEAD_WORDS:].index_add_(0, ids // 32, 1 << (ids % 32))
