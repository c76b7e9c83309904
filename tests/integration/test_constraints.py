"""Grammars, min_tokens, the thinking budget, biases, penalties and entropy, on a model that reasons."""

import asyncio
import json
import re

import jsonschema
import pytest
import torch
from msgspec.structs import replace
from support import bits, gaps, saved, tiny_model, true_distributions
from support.chat_models import chat_tokenizer

from rollout import AsyncEngine, Engine, InvalidRequest, SamplingParams
from trainer_bridge.batches import packed, padded, token_logprobs
from trainer_bridge.episodes import Episode
from trainer_bridge.parity import check_parity

TOKENIZER = chat_tokenizer("qwen3")
EOS, THINK, END = TOKENIZER.convert_tokens_to_ids(["<|im_end|>", "<think>", "</think>"])
CHAT = [{"role": "user", "content": "Who?"}]
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 5}, "tags": {"items": {"enum": ["é", 7]}, "maxItems": 3}},
    "required": ["name", "tags"],
    "additionalProperties": False,
}
SCHEMA["properties"]["tags"]["type"] = "array"
REGEX = r"(yes|no)/[0-9]{2,9}(, [a-zé]{1,4})*"
THINKS = {THINK: 8.0}
SETTINGS = [
    {"json_schema": SCHEMA},
    {"regex": REGEX, "temperature": 0.7, "top_k": 5, "return_sampling_mask": True, "min_tokens": 20},
    {"regex": REGEX, "temperature": 0, "thinking_budget": 3, "logit_bias": THINKS},
    {"json_schema": SCHEMA, "thinking_budget": 9, "logit_bias": THINKS, "top_p": 0.9, "unfiltered_logprobs": True},
    {"min_tokens": 12, "logit_bias": {EOS: 9}},
    {"presence_penalty": 0.7, "frequency_penalty": -0.4, "repetition_penalty": 1.2, "logit_bias": {5: 2, 6: -100}},
    {},
]


def reasoner():
    return tiny_model(vocab_size=len(TOKENIZER) + 9, eos_token_id=EOS)  # padded, as real embeddings are


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = saved(reasoner(), tmp_path_factory.mktemp("reasoner"))
    TOKENIZER.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def engine(folder, device):
    with Engine(folder, device=device, deterministic=True) as engine:
        yield engine


def mixed_batch(engine, n=4):
    all_params = [SamplingParams(n=n, max_tokens=200, seed=seed, **each) for seed, each in enumerate(SETTINGS)]
    all_params[-2:] = [replace(params, max_tokens=30) for params in all_params[-2:]]
    return engine.generate([CHAT] * len(all_params), all_params), all_params


def answer_of(sample):
    return sample.text.split("</think>", 1)[1].removeprefix("\n") if THINK in sample.token_ids else sample.text


def assert_obeys(sample, params):
    if params.json_schema:
        jsonschema.validate(json.loads(answer_of(sample)), SCHEMA)
    if params.regex:
        assert re.fullmatch(params.regex, answer_of(sample))


def largest_gap(samples, params, join=padded):
    batch = join(samples)
    return (token_logprobs(reasoner(), batch, params, TOKENIZER) - batch.logprobs).abs().max()


def test_samples_obey_and_a_trainer_reproduces_their_logprobs(engine):
    samples, all_params = mixed_batch(engine, n=8)
    for index, params in enumerate(all_params):
        group = samples[8 * index : 8 * index + 8]
        finished = [sample for sample in group if sample.finish_reason == "stop"]
        assert len(finished) >= 4 or not params.grammar_field or params.temperature == 0
        for sample in finished:
            assert_obeys(sample, params)
            assert len(sample.token_ids) > params.min_tokens
        assert largest_gap(group, params) < 1e-4 and largest_gap(group, params, packed) < 1e-4
    assert samples[-1].loss_mask is samples[-1].constraint is None
    with pytest.raises(InvalidRequest, match="pass the tokenizer"):
        token_logprobs(reasoner(), padded(samples[:1]), all_params[0])
    assert check_parity(engine, reasoner(), [CHAT], all_params[0]).max < 1e-4


def test_logprobs_are_those_of_the_allowed_tokens_and_entropy_is_that_of_all(engine):
    params = SamplingParams(n=4, regex="[a-f]{6}!", temperature=0.8, seed=0, top_logprobs=9, return_entropy=True)
    letters = TOKENIZER.encode("abcdef")
    for sample in engine.generate(["Text with no turn gets no reasoning"], params):
        truth = true_distributions(reasoner(), sample, params)
        allowed = truth[:6, letters].log_softmax(1)
        for position, top in enumerate(sample.top_logprobs[:6]):
            assert top == pytest.approx(dict(zip(letters, allowed[position].tolist(), strict=True)), abs=1e-4)
        assert sample.logprobs[6:] == [0, 0] and sample.loss_mask == [True] * 6 + [False] * 2
        assert sample.entropy == pytest.approx(torch.special.entr(truth.exp()).sum(1).tolist(), abs=1e-4)
    unfiltered = replace(params, unfiltered_logprobs=True)
    (sample, *_) = engine.generate(["Text"], unfiltered)
    assert gaps(reasoner(), sample, params).max() < 1e-4
    assert engine.score([sample], unfiltered)[0].logprobs == pytest.approx(sample.logprobs, abs=1e-5)


def test_biases_and_penalties_are_those_of_vllm(engine):
    params = SamplingParams(max_tokens=60, seed=0, presence_penalty=0.5, frequency_penalty=0.25, logit_bias={"7": 5})
    (sample,) = engine.generate([[7, 7, 8]], replace(params, ignore_eos=True))
    for position, logits in enumerate(true_distributions(reasoner(), sample)):
        counts = torch.tensor(sample.token_ids[:position], dtype=torch.int64).bincount(minlength=len(logits))
        logits[7] += 5
        logprobs = (logits - 0.25 * counts - 0.5 * (counts > 0)).log_softmax(0)
        assert sample.logprobs[position] == pytest.approx(logprobs[sample.token_ids[position]].item(), abs=1e-4)


@pytest.mark.parametrize("budget", [0, 5])
def test_a_spent_budget_forces_the_end_of_the_reasoning_out_of_the_loss(engine, budget):
    params = SamplingParams(max_tokens=12, thinking_budget=budget, seed=0, ignore_eos=True, logit_bias={END: -100})
    opened = TOKENIZER.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False) + "<think>\n"
    (sample,) = engine.generate([opened], params)
    assert sample.token_ids.index(END) == budget == sample.loss_mask.index(False) and sum(sample.loss_mask) == 11
    assert padded([sample]).loss_mask[0, -12:].tolist() == sample.loss_mask
    (early,) = engine.generate([opened], replace(params, thinking_budget=5, logit_bias={END: 100}))
    assert all(early.loss_mask)


def test_a_stop_string_counts_only_after_min_tokens_and_a_complete_grammar_ends_before_them(engine):
    (sample,) = engine.generate(["a"], SamplingParams(regex="(ab){9}", stop="b", min_tokens=4))
    assert (sample.text, sample.stop_reason) == ("ababa", "b")
    params = SamplingParams(regex="ab", min_tokens=9, ignore_eos=True, stop_token_ids=[3])
    assert engine.generate(["a"], params)[0].token_ids == [*TOKENIZER.encode("ab"), 3]


def test_each_turn_of_an_episode_has_its_own_constraint_and_counts(engine):
    params = SamplingParams(max_tokens=20, seed=0, frequency_penalty=0.5, logit_bias=THINKS, return_sampling_mask=True)
    episode = Episode(TOKENIZER, CHAT)
    for settings in ({"min_tokens": 5}, {"regex": "[a-c]{4}", "thinking_budget": 2}, {"thinking_budget": 1}):
        episode.add_sample(*engine.generate([episode.next_prompt], replace(params, **settings)))
        episode.add_messages(CHAT)
    assert sum(episode.loss_mask) <= sum(len(turn.token_ids) for turn in episode.turns) - 3
    assert largest_gap([episode, episode], params, packed) < 1e-4


def test_samples_keep_their_bits_through_speculation_and_resumption(engine):
    first, all_params = mixed_batch(engine, n=1)
    before = engine.status().accepted_tokens
    for _ in range(3):
        assert bits(mixed_batch(engine, n=1)[0]) == bits(first)
    assert engine.status().accepted_tokens > before
    for length in (1, 4, 5):
        groups = [[sample.copy()] for sample in first]
        for (sample,) in groups:
            sample.truncate(length)
            sample.finish_reason = "abort"
        assert engine.generate(groups, all_params, request_ids=[s.request_id for s in first]) == first


def test_a_resumed_sample_that_breaks_the_grammar_fails_alone(engine):
    params = SamplingParams(n=2, regex="a{9}", max_tokens=3)
    group = engine.generate(["a"], params)
    group[0].token_ids[1] = 5
    for sample in group:
        sample.finish_reason = "abort"
    broken, whole = engine.generate([group], replace(params, max_tokens=20))
    assert "grammar cannot go on after 3 tokens" in broken.error and whole.text == "a" * 9


@pytest.mark.slow
def test_samples_keep_their_bits_through_preemption_and_replicas_and_obey_on_two_ranks(folder):
    with Engine(folder, device="cpu", speculation=False) as engine:
        expected, _ = mixed_batch(engine)
    with Engine(folder, device="cpu", kv_cache_tokens=320, dp_size=2, threads=1) as engine:
        samples, _ = mixed_batch(engine)
        assert bits(samples) == bits(expected) and engine.status().preemptions
        assert [sample.constraint for sample in samples] == [sample.constraint for sample in expected]
    with Engine(folder, device="cpu", tp_size=2, kv_cache_tokens=640, threads=1) as engine:
        samples, all_params = mixed_batch(engine)
    for index, params in enumerate(all_params):
        assert largest_gap(samples[4 * index : 4 * index + 4], params) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("dp_size", [1, 2])
def test_a_grammar_that_is_being_checked_holds_up_only_its_own_abort(folder, dp_size):
    async def run():
        async with AsyncEngine(folder, device="cpu", dp_size=dp_size, threads=1) as engine:
            refused = asyncio.create_task(engine.generate(["a"], SamplingParams(regex="a?" * 60_000)))
            endless = SamplingParams(regex="a{4000}")
            aborted = asyncio.create_task(engine.generate(["a"], endless, ["endless"]))
            await asyncio.sleep(0.05)
            await engine.generate(["a"], SamplingParams(max_tokens=2), ["plain"])
            await engine.abort(["plain"])
            assert not refused.done()
            await engine.abort(["endless"])
            assert (await aborted)[0].finish_reason == "abort"
            with pytest.raises(InvalidRequest, match="too complex"):
                await refused

    asyncio.run(run())


LINKS = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(2000)} | {"d2000": {}}
REFUSED = [
    ({"regex": "(a"}, "regex cannot be used.*unclosed group"),
    ({"regex": r"[^\s\S]"}, "no text matches"),
    ({"regex": "a" * 300_000}, "at most 262144 characters"),
    ({"json_schema": {"type": "array", "uniqueItems": True}}, "json_schema cannot be used.*uniqueItems"),
    ({"json_schema": {"$defs": LINKS, "$ref": "#/$defs/d0"}}, "nested too deeply"),
    ({"regex": "a?" * 60_000}, "takes more than 1 s"),
    ({"json_schema": "[" * 100_000}, "not JSON"),
    ({"json_schema": "[]"}, "must be a JSON object"),
    ({"grammar": "start: nothing"}, "grammar cannot be used"),
    ({"regex": "a", "json_schema": {}}, "only one of"),
    ({"regex": "a", "ignore_eos": True}, "needs a stop token"),
    ({"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
    ({"logit_bias": {9999: 1}}, "logit_bias"),
    ({"logit_bias": {1: float("nan")}}, "logit_bias"),
]


def test_bad_constraints_are_refused_and_the_next_grammar_works(engine):
    for settings, problem in REFUSED:
        with pytest.raises(InvalidRequest, match=f"(?s){problem}"):
            engine.generate([CHAT], SamplingParams(**settings))
    assert engine.generate(["a"], SamplingParams(regex="b"))[0].text == "b"
