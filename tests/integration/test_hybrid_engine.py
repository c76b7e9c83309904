"""Recurrent states and sliding windows in a real engine, against transformers. One engine goes through every check."""

import re

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from support import VOCAB, advance, assert_serves, bits, gaps, generating, saved, tiny_model
from support.families import NATIVE, build, true_routes
from support.word_models import WORDS, word_tokenizer
from transformers import CONFIG_MAPPING

from rollout import Engine, SamplingParams

TEXT = np.random.RandomState(1).randint(8, VOCAB, 400).tolist()
BRIEF = SamplingParams(max_tokens=4, seed=0, ignore_eos=True)
ENDLESS = replace(BRIEF, n=3, max_tokens=3000)
LFM2 = {"layer_types": ["conv", "full_attention"]}


def model_of(family, seed=0):
    return build(family, seed) if family in NATIVE else tiny_model(family, seed, **LFM2)


def prefilled_by(engine, model, prompts, params=BRIEF):
    """Checks a call against transformers. Returns how many of its prompts' tokens were computed, and its samples."""
    before = engine.status().computed_tokens
    samples = assert_serves(engine, model, params, prompts)
    return engine.status().computed_tokens - before - sum(len(sample.token_ids) for sample in samples), samples


def check_shared_prefixes(engine, model):
    prompts = [TEXT[:64] + TEXT[start : start + 10] for start in (100, 110, 120)]
    count, _ = prefilled_by(engine, model, prompts, replace(BRIEF, n=3))
    assert count == 64 + 3 * 9


def check_later_turns(engine, model, has_states):
    params = replace(BRIEF, max_tokens=45, return_routed_experts=bool(engine.status().mixture_layers))
    (first,) = engine.generate([TEXT[130:200]], params)
    history = first.prompt_ids + first.token_ids + TEXT[:9]
    count, samples = prefilled_by(engine, model, [history], replace(params, n=2, max_tokens=4))
    assert count == (9 if has_states else len(history) - 1 - 96)
    if params.return_routed_experts:
        for sample in samples:
            np.testing.assert_array_equal(np.sort(sample.routed_experts.numpy()), true_routes(model, sample))

    # The frontend finds a stop string when the engine has gone on already.
    end = next(end for end in range(30, 45) if min(first.token_ids[end - 3 : end]) >= len(WORDS))
    stop = re.search(" ?".join(f"w{token}" for token in first.token_ids[end - 3 : end]), first.text)[0]
    engine.flush_cache()
    (stopped,) = engine.generate([first.prompt_ids], replace(params, stop=stop, max_tokens=55))
    assert stopped.token_ids == first.token_ids[:end]
    count, _ = prefilled_by(engine, model, [stopped.prompt_ids + stopped.token_ids + TEXT[:9]])
    assert count <= 70 + end + 8 - 96


def check_rewritten_turn(engine, model):
    engine.generate([TEXT[200:275]], BRIEF)
    count, _ = prefilled_by(engine, model, [TEXT[200:273] + TEXT[:9]])
    assert count == 73 + 8 - 64


def check_drafts(engine, model):
    """A repeated call's answer is drafted from the first. Timing decides whether drafts pay, so it may take a few."""
    before = engine.status()
    for seed in range(20):
        params = replace(BRIEF, max_tokens=70, temperature=0.1, seed=seed)
        first = assert_serves(engine, model, params, [TEXT[:5]])
        assert bits(engine.generate([TEXT[:5]], params)) == bits(first)
        after = engine.status()
        if 20 < after.accepted_tokens - before.accepted_tokens < after.drafted_tokens - before.drafted_tokens - 5:
            return
    pytest.fail("draft tokens were not both accepted and rejected")


def interrupted_by(engine, action):
    """Returns a group's samples, which have had tokens before and after an action."""
    with generating(engine, [TEXT[:40]], ENDLESS) as future:
        action()
        advance(engine, 20)
    return future.result()


def check_sleep(engine, model):
    def nap():
        engine.sleep()
        engine.wake()

    assert all(gaps(model, sample).max() < 1e-3 for sample in interrupted_by(engine, nap))


@torch.no_grad()
def check_in_flight(engine, model, other):
    for sample in interrupted_by(engine, lambda: engine.update_weights(other, version=1, in_flight="recompute")):
        old = sample.weight_versions.count(0)
        assert max(gaps(model, sample)[:old].max(), gaps(other, sample)[old:].max()) < 1e-3

    sample, *_ = interrupted_by(engine, lambda: engine.update_weights(model, version=2, in_flight="keep"))
    ids = torch.tensor([sample.prompt_ids + sample.token_ids])
    old = sample.weight_versions.count(1)
    split = len(sample.prompt_ids) + old - 1
    cache = other(ids[:, :split], use_cache=True).past_key_values
    for offset, logprob in enumerate(sample.logprobs[old : old + 5]):  # some layers go on by one token only
        position = split + offset
        logits = model(ids[:, position : position + 1], past_key_values=cache, use_cache=True).logits[0, 0]
        assert logprob == pytest.approx(logits.log_softmax(-1)[ids[0, position + 1]].item(), abs=1e-3)
    assert_serves(engine, model, BRIEF, [ids[0].tolist() + TEXT[:3]])

    for version, (in_flight, old_model, new_model) in enumerate([("wait", model, other), ("abort", other, model)], 3):
        params = replace(ENDLESS, max_tokens=60) if in_flight == "wait" else ENDLESS
        with generating(engine, [TEXT[:40]], params) as future:
            engine.update_weights(new_model, version=version, in_flight=in_flight)
            sample, *_ = future.result()
        assert gaps(old_model, sample).max() < 1e-3
        assert_serves(engine, new_model, BRIEF, [sample.prompt_ids + sample.token_ids + TEXT[:3]])


@pytest.mark.parametrize(
    ("family", "device"),
    [
        ("qwen3_5_moe_text", "cpu"),
        pytest.param("qwen3_5_moe_text", "cuda", marks=[pytest.mark.cuda, pytest.mark.slow]),
        pytest.param("mixtral", "cpu", marks=pytest.mark.slow),  # every layer has a window
        pytest.param("lfm2", "cpu", marks=pytest.mark.slow),  # runs through transformers
    ],
)
def test_prefixes_turns_drafts_sleep_and_syncs(family, device, tmp_path):
    if family not in CONFIG_MAPPING:
        pytest.skip("needs a newer transformers")
    model = model_of(family)
    word_tokenizer(VOCAB).save_pretrained(tmp_path)
    with Engine(saved(model, tmp_path), device=device, deterministic=family in NATIVE) as engine:
        check_shared_prefixes(engine, model)
        check_later_turns(engine, model, has_states=family != "mixtral")
        if family in NATIVE:
            check_rewritten_turn(engine, model)
            check_drafts(engine, model)
        check_sleep(engine, model)
        check_in_flight(engine, model, model_of(family, seed=1))
        assert engine.status().kv_tokens_used == 0


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.02), (torch.bfloat16, 0.15)])
def test_the_chunked_form_serves_groups_and_later_turns_in_16_bits(dtype, tolerance, tmp_path):
    """A GPU takes that form only in 16 bits. The first turn is too long for a CUDA graph, and the second is not."""
    heads = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    model, rounded = (build("qwen3_5_text", **heads) for _ in range(2))
    model.load_state_dict(rounded.to(dtype).state_dict())
    with Engine(saved(rounded, tmp_path), device="cuda", max_running=64, kv_cache_tokens=2048) as engine:
        params = replace(BRIEF, n=2, max_tokens=8)
        first = engine.generate([TEXT[:150], TEXT[:100] + TEXT[200:240]], params)
        second = engine.generate([first[0].prompt_ids + first[0].token_ids + TEXT[300:350]], params)
        assert engine.status().computed_tokens == 149 + 43 + 50 + 6 * 8
    for sample in first + second:
        assert gaps(model, sample).mean() < tolerance
