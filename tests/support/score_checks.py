"""Checks scores against transformers, and against what sampling reported."""

from types import SimpleNamespace

import pytest
import torch

from rollout import SamplingParams
from support import true_distributions


def assert_score_is_true(model, pair, score, params=None):
    params = params or SamplingParams()
    prompt_ids, token_ids = pair
    truth = true_distributions(model, SimpleNamespace(prompt_ids=prompt_ids, token_ids=token_ids), params)
    assert score.token_ids == token_ids
    assert score.logprobs == pytest.approx(truth[range(len(token_ids)), token_ids].tolist(), abs=1e-3)
    entropy = torch.distributions.Categorical(logits=truth).entropy()
    assert score.entropy == pytest.approx(entropy.tolist(), abs=1e-3)
    assert (score.top_logprobs is None) == (not params.top_logprobs)
    if params.top_logprobs:
        ids = torch.tensor([list(top) for top in score.top_logprobs])
        logprobs = torch.tensor([list(top.values()) for top in score.top_logprobs])
        torch.testing.assert_close(logprobs, truth.topk(params.top_logprobs).values, atol=1e-3, rtol=0)
        torch.testing.assert_close(logprobs, truth.gather(1, ids), atol=1e-3, rtol=0)


def assert_scores_truth(engine, model, pairs, params=None):
    scores = engine.score(pairs, params)
    for pair, score in zip(pairs, scores, strict=True):
        assert_score_is_true(model, pair, score, params)
    return scores


def check_group_is_scored(engine, model, text):
    """Scores a group whose prompt and tokens are each beyond the tiny models' windows and chunks."""
    prompt = text[:45]
    pairs = [(prompt, text[start : start + 40]) for start in (50, 60, 70)]
    engine.flush_cache()
    before = engine.status().computed_tokens
    assert_scores_truth(engine, model, pairs, SamplingParams(temperature=0.8, top_logprobs=3))
    assert engine.status().computed_tokens - before == len(prompt) - 1 + 3 * 40
