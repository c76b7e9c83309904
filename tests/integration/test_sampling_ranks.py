"""Sampling on several ranks, each of which draws for its share of a step's outputs."""

import pytest
import torch
from support import PROMPTS, bits, gaps, saved, tiny_model
from support.sampling_checks import assert_reports_truth
from support.score_checks import assert_scores_truth

from rollout import Engine, RolloutError, SamplingParams

VOCAB_SIZE = 1301  # three ranks divide neither this nor `max_running`, and a mask can be too long to list
MIXED = [
    {"max_tokens": 40, "temperature": 0, "repetition_penalty": 1.7},
    {"max_tokens": 3, "top_k": 700, "return_sampling_mask": True},
    {"max_tokens": 9, "top_p": 0.3, "top_logprobs": 5, "return_sampling_mask": True},
    {"max_tokens": 5, "prompt_logprobs": True, "top_logprobs": 2},
    {"max_tokens": 30, "top_k": 4, "repetition_penalty": 1.3, "return_sampling_mask": True, "n": 2},
    {"max_tokens": 14},
    {"max_tokens": 20, "top_k": 2, "top_logprobs": 3},
]


def wide_model():
    return tiny_model(vocab_size=VOCAB_SIZE, num_attention_heads=6, num_key_value_heads=3, num_hidden_layers=1)


@pytest.fixture(scope="module")
def three_ranks(tmp_path_factory):
    folder = saved(wide_model(), tmp_path_factory.mktemp("wide"))
    with Engine(folder, device="cpu", tp_size=3, max_running=7, threads=1) as engine:
        yield engine


def test_a_mixed_batch_reports_the_truth_and_each_sample_has_the_bits_that_it_has_alone(three_ranks):
    model = wide_model()
    all_params = [SamplingParams(seed=seed, ignore_eos=True, **settings) for seed, settings in enumerate(MIXED)]
    prompts = [PROMPTS[index % 3][:20] for index in range(len(MIXED))]
    samples = three_ranks.generate(prompts, all_params)
    params_of_samples = [params for params in all_params for _ in range(params.n)]
    for sample, params in zip(samples, params_of_samples, strict=True):
        assert_reports_truth(model, sample, params)
    settings_of_samples = [settings for settings in MIXED for _ in range(settings.get("n", 1))]
    for sample, settings in list(zip(samples, settings_of_samples, strict=True))[2::3]:
        alone = SamplingParams(seed=sample.seed, ignore_eos=True, **settings | {"n": 1})
        assert bits(three_ranks.generate([sample.prompt_ids], alone)) == bits([sample])


@pytest.mark.parametrize("settings", [{"temperature": 0.7, "top_logprobs": 3}, {"repetition_penalty": 1.5}])
def test_scores_are_shared_among_the_ranks(three_ranks, settings):
    pairs = [(PROMPTS[1], PROMPTS[1][:length]) for length in (30, 1, 8)]
    assert_scores_truth(three_ranks, wide_model(), pairs, SamplingParams(**settings))


def test_drafts_are_verified_across_ranks(three_ranks):
    params = SamplingParams(max_tokens=80, temperature=0, top_logprobs=2, ignore_eos=True)
    before = three_ranks.status().accepted_tokens
    for _ in range(2):
        (sample,) = three_ranks.generate(PROMPTS[:1], params)
        assert_reports_truth(wide_model(), sample, params)
    assert three_ranks.status().accepted_tokens > before


def test_logits_that_are_not_finite_fail_their_own_sample_on_any_rank(three_ranks):
    model = wide_model()
    with torch.no_grad():  # token 9 alone has a value in the first column, which the first norm makes infinite
        model.model.embed_tokens.weight[:, 0] = torch.arange(VOCAB_SIZE) == 9
        model.model.layers[0].input_layernorm.weight[0] = 3e38
    three_ranks.update_weights(model)
    params = SamplingParams(max_tokens=4, top_k=3, seed=0, stop_token_ids=[9], repetition_penalty=1.2)
    samples = three_ranks.generate([[9], [5], [9, 6], [7], [8], [4, 9]], params)
    with pytest.raises(RolloutError, match=r"sequences\[1\] could not be scored.* after position 2 are not finite"):
        three_ranks.score([([5], [6]), ([5], [6, 9, 7])])
    three_ranks.update_weights(wide_model())
    for sample in samples:
        if 9 in sample.prompt_ids:
            assert not sample.token_ids and "not finite" in sample.error
        else:
            assert sample.error is None and gaps(model, sample, params).max() < 1e-3
