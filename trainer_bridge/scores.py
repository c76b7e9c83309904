"""Scores as tensors in the shape of a batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from rollout import InvalidRequest, Score
from trainer_bridge.batches import Batch


@dataclass
class BatchScores:
    """Scores in the places of their tokens in a `Batch`. All are 0 outside its `loss_mask`."""

    logprobs: Tensor  # [rows, columns], as is the next
    entropy: Tensor
    top_ids: Tensor  # [rows, columns, k], the likeliest first, as is the next
    top_logprobs: Tensor  # -inf, with an id of 0, where a filter has kept fewer than k


def aligned(scores: Sequence[Score], batch: Batch) -> BatchScores:
    """Returns the scores of a batch's samples or episodes, which must be in the same order, as tensors."""
    device = batch.input_ids.device
    lengths = batch.cu_seqlens.diff()
    if len(scores) != len(lengths):
        raise InvalidRequest(f"There are {len(scores)} scores for a batch of {len(lengths)} samples")
    prompt_lengths = lengths - torch.tensor([len(score.token_ids) for score in scores], device=device)
    is_scored = batch.attention_mask & (batch.position_ids >= prompt_lengths[batch.sample_index])
    has_same_tokens = batch.input_ids[is_scored].tolist() == [token for score in scores for token in score.token_ids]
    if not has_same_tokens or (batch.loss_mask & ~is_scored).any():
        raise InvalidRequest("The scores are not those of the batch's samples, in its order")

    def placed(values: list[Any], dtype: torch.dtype, *more_dims: int) -> Tensor:
        tensor = torch.zeros(*is_scored.shape, *more_dims, dtype=dtype, device=device)
        tensor[is_scored] = torch.tensor(values, dtype=dtype, device=device).view(len(values), *more_dims)
        tensor[~batch.loss_mask] = 0
        return tensor

    tops = list(chain.from_iterable(score.top_logprobs or [{}] * len(score.token_ids) for score in scores))
    k = max(map(len, tops), default=0)
    return BatchScores(
        logprobs=placed([value for score in scores for value in score.logprobs], torch.float32),
        entropy=placed([value for score in scores for value in score.entropy], torch.float32),
        top_ids=placed([[*top, *[0] * (k - len(top))] for top in tops], torch.int64, k),
        top_logprobs=placed([[*top.values(), *[-torch.inf] * (k - len(top))] for top in tops], torch.float32, k),
    )
