"""Does to a trainer's logits what the engine's sampler did to its own, from each request's output."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollout import InvalidRequest, SamplingParams
from rollout.constraints.allowed_tokens import AllowedTokens, allows
from rollout.constraints.grammars import GrammarCompiler, GrammarError, vocabulary_of
from rollout.frontend.chat_template import tokenizer_of
from rollout.protocol.constraints import Constraint


class RequestOutput(NamedTuple):
    """What one request has drawn: a sample, or a part of an episode."""

    token_ids: list[int]
    loss_mask: list[bool]
    rows: slice  # its place among the batch's tokens that are in the loss mask
    constraint: Constraint | None


def output_penalties(outputs: list[RequestOutput], params: SamplingParams, like: Tensor) -> Tensor:
    """Returns what the presence and frequency penalties take from logits `like` [drawn tokens, vocab_size]."""
    penalties = torch.zeros_like(like)
    for output in outputs:
        ids, columns = torch.tensor(output.token_ids, device=like.device).unique(return_inverse=True)
        occurs = columns[:, None] == torch.arange(len(ids), device=like.device)  # [tokens, distinct ids]
        counts = (occurs.cumsum(0, dtype=torch.int32) - occurs.int())[output.loss_mask]  # before each token
        penalties[output.rows, ids] = counts * params.frequency_penalty + (counts > 0) * params.presence_penalty
    return penalties


@functools.lru_cache(1)
def _compiler_of(tokenizer: Any) -> GrammarCompiler:
    return GrammarCompiler(vocabulary_of(tokenizer_of(tokenizer)))


def banned_tokens(outputs: list[RequestOutput], tokenizer: Any, like: Tensor) -> Tensor:
    """Returns which of the logits `like` [drawn tokens, vocab_size] the constraints of these outputs have cut."""
    vocab_size = like.shape[1]
    banned = torch.zeros_like(like, dtype=torch.bool)
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=like.device)
    compile_once = functools.cache(lambda grammar: _compiler_of(tokenizer).compile(grammar))
    for output in outputs:
        constraint = output.constraint
        assert constraint
        if constraint.grammar and tokenizer is None:
            raise InvalidRequest("With a grammar, pass the tokenizer, or sample with unfiltered_logprobs")
        try:
            if constraint.grammar:
                matcher = compile_once(constraint.grammar).deep_copy()
                allowed = AllowedTokens(constraint, vocab_size, matcher, _compiler_of(tokenizer).eos_id)
            else:
                allowed = AllowedTokens(constraint, vocab_size)
            masks = _masks_by_row(allowed, output)
        except GrammarError as error:
            raise InvalidRequest(f"A sample does not follow its constraint with this tokenizer: {error}") from None
        if masks:
            octets = torch.from_numpy(np.stack(list(masks.values())).view(np.uint8)).to(like.device)
            banned[list(masks)] = (octets[:, :, None] & bits == 0).flatten(1)[:, :vocab_size]
    return banned


def _masks_by_row(allowed: AllowedTokens, output: RequestOutput) -> dict[int, np.ndarray]:
    masks = {}
    row = output.rows.start
    for index, (token, is_drawn) in enumerate(zip(output.token_ids, output.loss_mask, strict=True)):
        allowed.extend(output.token_ids[len(allowed.tokens) : index])
        if not is_drawn:
            continue
        if (mask := allowed.mask()) is not None:
            if not allows(mask, token):
                raise GrammarError(f"its token {index} is not allowed")
            masks[row] = mask
        row += 1
    return masks
