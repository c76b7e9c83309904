"""Samples and episodes as tensors, and their logprobs under the model being trained."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rollout import InvalidRequest, Sample, SamplingParams
from rollout.protocol.constraints import OutputSpan
from rollout.protocol.masks import SamplingMask
from trainer_bridge.episodes import Episode
from trainer_bridge.logit_processors import RequestOutput, banned_tokens, output_penalties

Device = torch.device | str | None


@dataclass
class Batch:
    """Samples as tensors for a training step.

    The first seven fields are [rows, columns]. Each describes the token in the same place, so nothing is shifted.
    """

    input_ids: Tensor
    position_ids: Tensor
    attention_mask: Tensor  # false on padding
    loss_mask: Tensor  # true where the engine drew the token, and was not forced to
    logprobs: Tensor  # the engine's; 0 outside `loss_mask`
    weight_versions: Tensor  # -1 outside `loss_mask`
    sample_index: Tensor  # so `advantages[batch.sample_index]` has one a token
    cu_seqlens: Tensor  # [samples + 1]: where each sample starts among the tokens that are not padding
    kept_ids: Tensor | None  # int32: the ids that filters kept, for one drawn token after another
    kept_counts: Tensor | None  # [drawn tokens]: how many of them each token has, or 0 if it came without a mask
    outputs: list[RequestOutput] = field(default_factory=list)  # for the penalties and constraints, which count in each

    @property
    def sampling_mask(self) -> Tensor | None:
        """The kept ids as [drawn tokens, widest], filled up with repeats. One wide row makes all of it large."""
        if self.kept_ids is None or self.kept_counts is None:
            return None
        if not self.kept_counts.all():
            raise InvalidRequest("Only some of the batch's tokens have a sampling mask. Use kept_ids and kept_counts")
        starts = self.kept_counts.cumsum(0) - self.kept_counts
        columns = torch.arange(int(self.kept_counts.max()), device=starts.device)
        offsets = torch.where(columns < self.kept_counts[:, None], columns, 0)
        return self.kept_ids[starts[:, None] + offsets].long()


def padded(samples: Sequence[Sample | Episode], device: Device = None, pad_id: int = 0) -> Batch:
    """Returns a batch with a row for each sample, padded on the right."""
    return _batch(samples, device, pad_id, lambda rows, fill: pad_sequence(rows, True, fill))


def packed(samples: Sequence[Sample | Episode], device: Device = None) -> Batch:
    """Returns a batch of one row with no padding. transformers parts the samples by their `position_ids`."""
    return _batch(samples, device, 0, lambda rows, fill: torch.cat(rows)[None])


def _batch(
    samples: Sequence[Sample | Episode], device: Device, pad_id: int, join: Callable[[list[Tensor], int], Tensor]
) -> Batch:
    if not samples:
        raise InvalidRequest("A batch needs at least one sample")
    for index, sample in enumerate(samples):
        if sample.error:
            raise InvalidRequest(f"samples[{index}] failed, so leave it out: {sample.error}")
    lengths = [len(sample.prompt_ids) + len(sample.token_ids) for sample in samples]
    drawn = [sample.loss_mask or [True] * len(sample.token_ids) for sample in samples]

    def column(rows: Sequence[Sequence[Any]], fill: int, dtype: torch.dtype = torch.int64) -> Tensor:
        """Joins one field of all samples. A row that leaves out the prompt gets `fill` there too."""
        whole = [[*[fill] * (length - len(row)), *row] for row, length in zip(rows, lengths, strict=True)]
        return join([torch.tensor(row, dtype=dtype) for row in whole], fill).to(device)

    kept_ids, kept_counts = _kept(samples, drawn, device)
    loss_mask = column(drawn, False, torch.bool)
    return Batch(
        input_ids=column([sample.prompt_ids + sample.token_ids for sample in samples], pad_id),
        position_ids=column([range(length) for length in lengths], 0),
        attention_mask=column([[True] * length for length in lengths], False, torch.bool),
        loss_mask=loss_mask,
        logprobs=column([sample.logprobs for sample in samples], 0, torch.float32).where(loss_mask, 0),
        weight_versions=column([sample.weight_versions for sample in samples], -1).where(loss_mask, -1),
        sample_index=column([[index] * length for index, length in enumerate(lengths)], 0),
        cu_seqlens=torch.tensor([0, *lengths], device=device).cumsum(0, dtype=torch.int32),
        kept_ids=kept_ids,
        kept_counts=kept_counts,
        outputs=_outputs(samples, drawn),
    )


def _outputs(samples: Sequence[Sample | Episode], drawn: list[list[bool]]) -> list[RequestOutput]:
    """Returns the output of each request that has a token in the loss mask."""
    outputs = []
    first_row = 0
    for sample, is_drawn in zip(samples, drawn, strict=True):
        spans = sample.spans if isinstance(sample, Episode) else [OutputSpan(0, len(is_drawn), sample.constraint)]
        rows = list(itertools.accumulate(is_drawn, initial=first_row))
        for start, stop, constraint in spans:
            if rows[start] < rows[stop]:
                place = slice(rows[start], rows[stop])
                outputs.append(RequestOutput(sample.token_ids[start:stop], is_drawn[start:stop], place, constraint))
        first_row = rows[-1]
    return outputs


def _kept(
    samples: Sequence[Sample | Episode], drawn: list[list[bool]], device: Device
) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """Joins the samples' masks, without the rows of the tokens that are not in the loss mask."""
    all_ids = []
    all_counts = []
    for sample, is_drawn in zip(samples, drawn, strict=True):
        if sample.sampling_mask:
            ids, offsets = SamplingMask.of(sample.sampling_mask).numpy()
            counts = np.diff(offsets)
            all_ids.append(ids[np.repeat(is_drawn, counts)])
            all_counts.append(counts[is_drawn])
        else:
            all_counts.append(np.zeros(sum(is_drawn), np.int64))
    if not all_ids:
        return None, None
    return torch.from_numpy(np.concatenate(all_ids)).to(device), torch.from_numpy(np.concatenate(all_counts)).to(device)


def token_logprobs(model: Any, batch: Batch, params: SamplingParams, tokenizer: Any = None) -> Tensor:
    """Returns what `batch.logprobs` would be under `model`, with gradients. `params` must have drawn the samples.

    Each sample brings its own constraint. One with a grammar and no sampling mask needs the engine's `tokenizer`.
    """
    drawn = batch.loss_mask
    is_filtered = params.filters and not params.unfiltered_logprobs
    has_all_masks = batch.kept_counts is not None and batch.kept_counts.all()
    if is_filtered and not has_all_masks and drawn.any():
        raise InvalidRequest("With top_k, top_p or min_p, sample with return_sampling_mask or unfiltered_logprobs")
    columns = drawn.any(0).nonzero()[:, 0]
    # Causal attention never looks at padding on the right, and a mask would hide the packing from transformers.
    inputs = {"input_ids": batch.input_ids, "position_ids": batch.position_ids, "use_cache": False}
    logits = model(**inputs, logits_to_keep=columns - 1).logits  # [rows, len(columns), vocab_size]
    logits = logits[drawn[:, columns]].float()  # [drawn tokens, vocab_size]
    if params.logit_bias:
        biases = logits.new_zeros(logits.shape[1])
        biases[list(params.logit_bias)] = logits.new_tensor(list(params.logit_bias.values()))
        logits = logits + biases
    if params.repetition_penalty != 1:
        penalised = torch.where(logits < 0, logits * params.repetition_penalty, logits / params.repetition_penalty)
        logits = torch.where(_seen(batch, logits.shape[1]), penalised, logits)
    if params.presence_penalty or params.frequency_penalty:
        logits = logits - output_penalties(batch.outputs, params, logits)
    if params.temperature not in (0, 1):
        logits = logits / params.temperature
    if not params.unfiltered_logprobs:
        logits = _filtered(logits, batch, tokenizer)
    logprobs = -torch.nn.functional.cross_entropy(logits, batch.input_ids[drawn], reduction="none")
    return torch.zeros_like(batch.logprobs).masked_scatter(drawn, logprobs)


def _filtered(logits: Tensor, batch: Batch, tokenizer: Any) -> Tensor:
    """Cuts what the sampling masks leave out. Where there is none, it cuts what the constraint did not allow."""
    constrained = [output for output in batch.outputs if output.constraint]
    if batch.kept_ids is not None and batch.kept_counts is not None:
        rows = torch.repeat_interleave(batch.kept_counts.int(), output_size=len(batch.kept_ids))
        has_mask = batch.kept_counts > 0
        cut = has_mask[:, None].expand_as(logits).clone()
        cut[rows, batch.kept_ids] = False
        logits = logits.masked_fill(cut, -torch.inf)
        constrained = [output for output in constrained if not has_mask[output.rows.start]]
    if constrained:
        logits = logits.masked_fill(banned_tokens(constrained, tokenizer, logits), -torch.inf)
    return logits


def _seen(batch: Batch, vocab_size: int) -> Tensor:
    """Returns, as [drawn tokens, vocab_size], whether each id came earlier in the token's sample."""
    is_real = batch.attention_mask
    is_drawn = batch.loss_mask
    num_samples = len(batch.cu_seqlens) - 1
    never = batch.input_ids.shape[1]
    first_positions = batch.input_ids.new_full((num_samples * vocab_size,), never)
    indices = (batch.sample_index * vocab_size + batch.input_ids)[is_real]
    first_positions.scatter_reduce_(0, indices, batch.position_ids[is_real], "amin")
    first_positions = first_positions.view(num_samples, vocab_size)
    return first_positions[batch.sample_index[is_drawn]] < batch.position_ids[is_drawn][:, None]
