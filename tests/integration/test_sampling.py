"""The training signal: what is drawn, and what is reported about it."""

import math
import random
from collections import Counter

import numpy as np
import pytest
import torch
from support import EOS, PROMPTS, VOCAB, assert_serves, bits, gaps, true_distributions

from rollout import Engine, InvalidRequest, SamplingParams
from rollout.kernels.gumbel import noise_keys, uniform


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.6, "top_p": 0.8}], ids=str)
def test_tokens_follow_the_reported_distribution(engine, model, settings):
    params = SamplingParams(n=4000, max_tokens=1, seed=0, **settings)
    samples = engine.generate(PROMPTS[:1], params)
    expected = true_distributions(model, samples[0], params)[0].exp() * params.n
    counts = Counter(sample.token_ids[0] for sample in samples)
    assert all(expected[token] > 0 for token in counts)
    common = (expected > 5).nonzero()[:, 0].tolist()
    chi_square = sum((counts[token] - expected[token]) ** 2 / expected[token] for token in common)
    assert abs(chi_square - len(common)) < 4 * math.sqrt(2 * len(common))


def test_noise_is_independent_across_neighbouring_seeds_and_positions():
    seeds, positions = np.meshgrid(np.arange(300, dtype=np.uint64), np.arange(300))
    noise = uniform(noise_keys(seeds, positions).astype(np.uint64), np.zeros(1, np.uint64))
    assert len(np.unique(noise)) == noise.size and abs(noise.mean() - 0.5) < 0.005
    for shifted in (np.roll(noise, 1, 0), np.roll(noise, 1, 1), noise.T):
        assert abs(np.corrcoef(noise.flat, shifted.flat)[0, 1]) < 0.02


def test_the_kept_set_and_the_top_logprobs_are_those_of_the_drawn_distribution(either, model):
    params = SamplingParams(
        n=2, max_tokens=8, temperature=0.5, top_p=0.3, top_logprobs=5, return_sampling_mask=True, seed=0
    )
    for sample in assert_serves(either, model, params):
        rows = zip(true_distributions(model, sample, params), sample.sampling_mask, sample.top_logprobs, strict=True)
        for truth, kept, top in rows:
            assert kept == truth.isfinite().nonzero()[:, 0].tolist()
            assert list(top) == truth.topk(min(5, len(kept))).indices.tolist()
            assert list(top.values()) == pytest.approx(truth[list(top)].tolist(), abs=1e-4)
    unfiltered = SamplingParams(max_tokens=1, return_sampling_mask=True)
    assert either.generate(PROMPTS[:1], unfiltered)[0].sampling_mask is None


def test_prompt_logprobs_are_plain_and_complete_even_when_the_prompt_is_cached(either, model):
    prompt = [random.Random(i).randrange(VOCAB) for i in range(700)]
    either.generate([prompt], SamplingParams(max_tokens=1))
    params = SamplingParams(n=3, max_tokens=2, temperature=0.5, top_k=3, repetition_penalty=2, prompt_logprobs=True)
    truth = model(torch.tensor([prompt])).logits[0].log_softmax(-1)[range(699), prompt[1:]].tolist()
    for sample in assert_serves(either, model, params, [prompt]):
        assert sample.prompt_logprobs[0] is None and sample.prompt_logprobs[1:] == pytest.approx(truth, abs=1e-4)


def test_siblings_differ_and_a_rerun_repeats(either):
    params = SamplingParams(n=4, max_tokens=20, ignore_eos=True, seed=5)
    samples = either.generate([PROMPTS[0]] * 2, params)
    assert len({tuple(sample.token_ids) for sample in samples}) == 8
    assert bits(either.generate([PROMPTS[0]] * 2, params)) == bits(samples)
    first, second = (either.generate(PROMPTS[:1], SamplingParams(max_tokens=20, ignore_eos=True)) for _ in range(2))
    assert first[0].token_ids != second[0].token_ids


def test_a_sample_has_the_same_bits_alone_in_a_batch_cached_and_preempted(engine, tiny_folder, device):
    settings = {"max_tokens": 70, "ignore_eos": True, "temperature": 0.9, "top_p": 0.9, "repetition_penalty": 1.1}
    prompts, params = [*PROMPTS, PROMPTS[1][:64], PROMPTS[1] * 2], SamplingParams(n=5, seed=7, **settings)
    cold = engine.generate(prompts, params)
    assert bits(engine.generate(prompts, params)) == bits(cold)
    for sample in cold[::3]:
        engine.flush_cache()
        assert bits(engine.generate([sample.prompt_ids], SamplingParams(seed=sample.seed, **settings))) == bits(
            [sample]
        )
    with Engine(tiny_folder, device=device, deterministic=True, kv_cache_tokens=320, threads=3) as cramped:
        assert bits(cramped.generate(prompts, params)) == bits(cold)
        assert cramped.status().preemptions > 5


def test_a_sample_resumes_from_its_own_tokens_and_seed(engine):
    (whole,) = engine.generate(PROMPTS[:1], SamplingParams(max_tokens=50, ignore_eos=True))
    params = SamplingParams(max_tokens=30, ignore_eos=True, seed=whole.seed)
    (rest,) = engine.generate([whole.prompt_ids + whole.token_ids[:20]], params)
    assert (rest.token_ids, rest.logprobs) == (whole.token_ids[20:], whole.logprobs[20:])


def test_separate_requests_share_their_prompt(engine):
    before = engine.status().computed_tokens
    engine.generate([PROMPTS[1]] * 16, [SamplingParams(max_tokens=3, ignore_eos=True)] * 16)
    assert engine.status().computed_tokens - before == len(PROMPTS[1]) - 1 + 16 * 3


def test_every_finish_keeps_its_last_token_and_equal_lengths(either):
    samples = either.generate(PROMPTS[:1], SamplingParams(n=60, max_tokens=60, stop_token_ids=[11], seed=0))
    for sample in samples:
        assert len(sample.token_ids) == len(sample.logprobs) == len(sample.weight_versions)
        assert not {EOS, 11} & set(sample.token_ids[:-1])
        assert sample.finish_reason == ("stop" if sample.token_ids[-1] in (EOS, 11) else "length")
    assert {EOS, 11} <= {s.token_ids[-1] for s in samples} and 60 in {len(s.token_ids) for s in samples}


def test_streaming_and_completion_order_give_the_same_samples(either):
    in_step = {"ignore_eos": True, "repetition_penalty": 1.1}  # no guesses, with which a longer group could end first
    params = [SamplingParams(n=2, max_tokens=length, seed=0, **in_step) for length in (90, 3, 40)]
    samples = either.generate(PROMPTS, params, request_ids=["a", "b", "c"])
    groups = list(either.generate_as_completed(PROMPTS, params, request_ids=["a", "b", "c"]))
    assert groups == [samples[2:4], samples[4:], samples[:2]]
    streamed = [[] for _ in samples]
    for delta in either.stream(PROMPTS, params):
        streamed[delta.index] += delta.token_ids
    assert streamed == [sample.token_ids for sample in samples]


def test_a_prompt_at_the_limit_fails_alone(either):
    full, nearly, short = either.generate([[3] * 4096, [3] * 4094, [3]], SamplingParams(ignore_eos=True, max_tokens=5))
    assert (full.finish_reason, full.token_ids) == ("error", []) and "max_model_len=4096" in full.error
    assert [(s.finish_reason, len(s.token_ids)) for s in (nearly, short)] == [("length", 2), ("length", 5)]


def test_an_overflow_fails_one_sample_alone_and_leaves_nothing_behind(either, model):
    with torch.no_grad():  # token 9 alone has a value in the first column, which the first norm makes infinite
        model.model.embed_tokens.weight[:, 0] = torch.arange(VOCAB) == 9
        model.model.layers[0].input_layernorm.weight[0] = 3e38
    either.update_weights(model)
    params = SamplingParams(max_tokens=4, top_k=3, seed=0, stop_token_ids=[9])
    for _ in range(2):
        good, bad = either.generate([PROMPTS[0], PROMPTS[2]], params)
        assert (bad.finish_reason, bad.token_ids) == ("error", []) and "not finite" in bad.error
        assert good.error is None and gaps(model, good, params).max() < 1e-3


def test_prompts_may_be_tensors_arrays_or_tuples(either):
    params = [SamplingParams(max_tokens=np.int64(4), temperature=np.float32(1), seed=0)] * 4
    forms = [torch.tensor([5, 6, 7]), np.array([5, 6, 7]), (5, 6, 7), list(np.array([5, 6, 7]))]
    assert bits(either.generate(forms, params)) == bits(either.generate(PROMPTS[:1], params[0])) * 4
    assert either.generate([]) == []


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (("hello",), "list of"),
        (([1, 2, 3],), "prompts"),
        (([[1], []],), r"prompts\[1\] is empty"),
        (([[VOCAB]],), "0 to 210"),
        (([[-1]],), "0 to 210"),
        (([[1.5]],), "prompts"),
        (([[2**70]],), "prompts|encoded"),
        ((["text"],), "tokenizer"),
        (([[1]], [SamplingParams()] * 2), "params has 2"),
        (([[1]], SamplingParams(stop_token_ids=[VOCAB])), "stop_token_ids"),
        (([[1], [2]], None, ["a", "a"]), "repeated"),
    ],
    ids=str,
)
def test_a_bad_request_names_its_fault(either, arguments, named):
    with pytest.raises(InvalidRequest, match=named):
        either.generate(*arguments)


@pytest.mark.parametrize(
    "field",
    [
        *({"n": 0}, {"n": 1.5}, {"n": True}, {"temperature": -1}, {"temperature": math.nan}, {"top_p": 0}),
        *({"top_k": -2}, {"min_p": 2}, {"repetition_penalty": 0}, {"max_tokens": 0}, {"seed": 2**64}),
        *({"stop": [""]}, {"stop": 5}, {"stop_token_ids": [-1]}, {"top_logprobs": 10**6}, {"ignore_eos": "no"}),
    ],
    ids=str,
)
def test_a_bad_parameter_is_named(field):
    with pytest.raises(InvalidRequest, match=next(iter(field))):
        SamplingParams(**field)


def test_a_quota_returns_the_unfinished_groups_which_resume_after_a_sync(either, model, other):
    params = [SamplingParams(n=2, max_tokens=length, ignore_eos=True, seed=1) for length in (5, 1500, 8)]
    groups = list(either.generate_as_completed(PROMPTS, params, quota=2))
    assert [{sample.finish_reason for sample in group} for group in groups] == [{"length"}, {"length"}, {"abort"}]
    lengths = [len(sample.token_ids) for sample in groups[-1]]
    assert all(lengths) and bits(either.generate(groups[-1:], params[1])) == bits(either.generate(PROMPTS, params)[2:4])

    either.update_weights(other, version=5)
    resumed = either.generate(groups[::2], params[1])
    assert bits(resumed[:2]) == bits(groups[0]), "a finished sample stays as it was"
    for sample, length in zip(resumed[2:], lengths, strict=True):
        assert sample.weight_versions == [0] * length + [5] * (1500 - length)
        assert max(gaps(model, sample)[:length].max(), gaps(other, sample)[length:].max()) < 1e-3
    groups[-1][0].logprobs.pop()
    with pytest.raises(InvalidRequest, match="do not match its tokens"):
        either.generate(groups[-1:], params[1])
