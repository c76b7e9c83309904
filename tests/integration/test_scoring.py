"""`score` on real engines and servers, against transformers and against what sampling reported."""

import asyncio
import json
import math
import random
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from itertools import compress

import pytest
import torch
from msgspec.structs import replace
from support import PROMPTS, VOCAB, generating, wait_until
from support.score_checks import assert_score_is_true, assert_scores_truth, check_group_is_scored

from rollout import InvalidRequest, InvalidState, SamplingParams
from trainer_bridge import AsyncRolloutClient
from trainer_bridge.batches import packed, padded
from trainer_bridge.episodes import Episode
from trainer_bridge.scores import aligned

TEXT = random.Random(0).choices(range(3, VOCAB), k=4096)  # the tiny model's whole context
PAIRS = [(TEXT[:1], TEXT[1:300]), (TEXT[:70], TEXT[100:101]), (TEXT[:70], TEXT[200:240]), (TEXT[5:38], TEXT[:64])]
LONG_PAIRS = [(TEXT[start : start + 40], TEXT[:4000]) for start in range(2)]


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.6, "top_logprobs": 5}, {"repetition_penalty": 1.7}])
def test_scores_match_transformers(either, model, settings):
    scores = assert_scores_truth(either, model, PAIRS, SamplingParams(**settings))
    assert {score.weight_version for score in scores} == {0}


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {"temperature": 0.7, "repetition_penalty": 1.3},
        {"top_k": 20, "top_p": 0.8, "return_sampling_mask": True},
        {"presence_penalty": 0.5, "frequency_penalty": 0.3, "logit_bias": {7: 3.0}},
        {"min_p": 0.2, "unfiltered_logprobs": True},
    ],
)
def test_a_score_has_the_bits_that_sampling_reported(engine, settings):
    params = SamplingParams(n=3, max_tokens=40, seed=0, top_logprobs=4, return_entropy=True, **settings)
    samples = engine.generate(PROMPTS, params)
    before = engine.status().computed_tokens
    warm = engine.score(samples, params)
    assert engine.status().computed_tokens - before == sum(len(sample.token_ids) for sample in samples)
    engine.flush_cache()
    assert engine.score(samples, params) == warm
    for sample, score in zip(samples, warm, strict=True):
        assert (score.logprobs, score.top_logprobs) == (sample.logprobs, sample.top_logprobs)
        assert score.entropy == sample.entropy


def test_a_token_that_a_filter_cuts_has_no_probability_unless_logprobs_are_unfiltered(either):
    (plain,) = either.score(PAIRS[:1])
    (filtered,) = either.score(PAIRS[:1], SamplingParams(top_k=20, top_logprobs=20))
    is_kept = [token in top for token, top in zip(filtered.token_ids, filtered.top_logprobs, strict=True)]
    assert [logprob > -math.inf for logprob in filtered.logprobs] == is_kept and 0 < sum(is_kept) < len(is_kept)
    assert either.score(PAIRS[:1], SamplingParams(top_k=20, unfiltered_logprobs=True)) == [plain]


def test_an_episode_is_scored_over_all_its_turns(engine):
    episode = Episode.from_ids(PROMPTS[1], [])
    params = SamplingParams(max_tokens=9, temperature=0.7, repetition_penalty=1.2, seed=0)
    for between in ([], [4, 5, 6]):
        episode.append(between, engine.generate([episode.prompt_ids + episode.token_ids + between], params)[0])
    (score,) = engine.score([episode], params)
    assert list(compress(score.logprobs, episode.loss_mask)) == list(compress(episode.logprobs, episode.loss_mask))
    for batch in (padded([episode, episode]), packed([episode, episode])):
        tensors = aligned(engine.score([episode, episode], replace(params, top_logprobs=VOCAB)), batch)
        assert torch.equal(tensors.logprobs, batch.logprobs) and torch.equal(tensors.entropy > 0, batch.loss_mask)
        own = tensors.top_logprobs[(tensors.top_ids == batch.input_ids[..., None]) & batch.loss_mask[..., None]]
        assert torch.equal(own, batch.logprobs[batch.loss_mask])
    assert aligned([score], padded([episode])).top_ids.shape[2] == 0
    with pytest.raises(InvalidRequest, match="not those of the batch"):
        aligned(engine.score(PAIRS[1:2]), padded([episode]))
    with pytest.raises(InvalidRequest, match="several turns"):
        engine.score([episode], SamplingParams(presence_penalty=1))


def test_a_group_computes_its_prompt_once(either, model):
    check_group_is_scored(either, model, TEXT)


def test_a_sequence_may_fill_the_context(engine, model):
    assert_scores_truth(engine, model, [(TEXT[:3900], TEXT[3900:])])
    with pytest.raises(InvalidRequest, match=r"sequences\[1\] has 4097 tokens .* max_model_len is 4096"):
        engine.score([([5], [6]), ([5], TEXT)])


def test_sequences_may_be_tensors_or_empty_and_each_may_have_its_own_params(either):
    params = [SamplingParams(temperature=0.5), SamplingParams(top_logprobs=2)]
    first, second = either.score([(torch.tensor([5, 6]), torch.tensor([7, 8])), ([5], [])], params)
    assert [first] == either.score([([5, 6], [7, 8])], params[0])
    assert (second.logprobs, second.top_logprobs, second.weight_version) == ([], [], -1)
    assert either.score([]) == []


@pytest.mark.parametrize(
    ("sequences", "cause"),
    [
        ("text", "sequences must be a list"),
        ([[5, 6, 7]], r"sequences\[0\] must be a Sample, an Episode or a pair"),
        ([[5, 6]], r"sequences\[0\].prompt_ids"),
        ([("a prompt", [6])], r"sequences\[0\].prompt_ids"),
        ([([5], [6]), ([], [6])], r"sequences\[1\] has no prompt_ids"),
        ([([5], [VOCAB])], r"token_ids of sequences\[0\] must be token ids"),
        ([([-1], [6])], r"prompt_ids of sequences\[0\] must be token ids"),
    ],
)
def test_bad_sequences_are_refused(either, sequences, cause):
    with pytest.raises(InvalidRequest, match=cause):
        either.score(sequences)


@pytest.mark.parametrize("start", [0, 65, 70, 99, 100, 500])
def test_prompt_logprobs_from_a_position_take_the_rest_from_the_cache(either, model, start):
    prompt = TEXT[:100]
    either.generate([prompt[:70]], SamplingParams(max_tokens=1))
    before = either.status().computed_tokens
    params = SamplingParams(n=2, max_tokens=1, prompt_logprobs=True, prompt_top_logprobs=2, prompt_logprobs_start=start)
    samples = either.generate([prompt], params)
    assert either.status().computed_tokens - before <= (99 if start == 0 else 35) + 2
    first = min(max(start, 1), 100)
    (score,) = either.score([(prompt[:first], prompt[first:])], SamplingParams(top_logprobs=2))
    for sample in samples:
        assert sample.prompt_logprobs == [None] * first + score.logprobs
        assert sample.prompt_top_logprobs == [None] * first + score.top_logprobs


def test_constraints_are_refused_unless_they_cannot_change_a_logprob(engine):
    with pytest.raises(InvalidRequest, match="cannot follow regex"):
        engine.score(PAIRS, SamplingParams(regex="a+"))
    assert engine.score(PAIRS, SamplingParams(regex="a+", min_tokens=3, unfiltered_logprobs=True)) == engine.score(
        PAIRS
    )


def pause_within_a_score(engine, pool):
    """Returns the future of a call whose first sequence has some of its scores, and not all."""
    for _ in range(20):
        before = engine.status().computed_tokens
        engine.pause()
        future = pool.submit(engine.score, LONG_PAIRS)
        wait_until(lambda: engine.status().waiting == len(LONG_PAIRS))
        engine.resume()
        engine.pause()
        if 100 < engine.status().computed_tokens - before < 4000:
            return future
        engine.resume()
        future.result()
    raise AssertionError("no pause fell within the first sequence")


@pytest.mark.parametrize("in_flight", ["recompute", "keep", "wait", "abort"])
def test_a_score_that_a_sync_interrupts_has_one_version(engine, other, in_flight):
    with ThreadPoolExecutor(1) as pool:
        future = pause_within_a_score(engine, pool)
        engine.update_weights(other, version=1, in_flight=in_flight)
        engine.resume()
        score = future.result()[0]
    assert score.weight_version == 1
    assert_score_is_true(other, LONG_PAIRS[0], score)


def test_scores_end_however_fast_syncs_come(engine, model, other):
    models = [model, other]
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(engine.score, LONG_PAIRS)
        for version in range(1, 200):
            engine.update_weights(models[version % 2], version=version, in_flight="keep")
            if future.done():
                break
        assert future.done()
    for pair, score in zip(LONG_PAIRS, future.result(), strict=True):
        assert_score_is_true(models[score.weight_version % 2], pair, score)


def test_a_score_goes_on_after_a_sleep_and_raises_after_an_abort(engine, model):
    with ThreadPoolExecutor(1) as pool:
        future = pause_within_a_score(engine, pool)
        engine.sleep()
        with pytest.raises(InvalidState, match="asleep"):
            engine.score(PAIRS)
        engine.wake()
        engine.resume()
        assert_score_is_true(model, LONG_PAIRS[0], future.result()[0])

        future = pause_within_a_score(engine, pool)
        engine.abort()
        with pytest.raises(InvalidState, match=r"sequences\[0\] was aborted"):
            future.result()


def test_scores_run_beside_samples(engine, model):
    with generating(engine):
        assert_scores_truth(engine, model, PAIRS)


def test_the_async_client_and_plain_http_give_the_same_scores(client, server):
    params = SamplingParams(temperature=0.7, top_logprobs=2)
    samples = client.generate(PROMPTS, replace(params, max_tokens=5))
    scores = client.score(samples, params)

    async def score():
        async with AsyncRolloutClient(server.url) as async_client:
            return await async_client.score(samples, params)

    assert asyncio.run(score()) == scores
    sequences = [{"prompt_ids": sample.prompt_ids, "token_ids": sample.token_ids, "text": ""} for sample in samples]
    body = json.dumps({"sequences": sequences, "params": {"temperature": 0.7, "top_logprobs": 2}}).encode()
    request = urllib.request.Request(f"{server.url}/score", body, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request) as response:
        replied = json.load(response)["scores"]
    assert [each["logprobs"] for each in replied] == [score.logprobs for score in scores]
