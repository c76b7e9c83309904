"""Every family against transformers. Starting an engine is most of the cost, so each one goes through many checks."""

import json
import logging

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from support import PROMPTS, TRITON_DEVICE, VOCAB, assert_serves, bits, gaps, saved, true_distributions
from support.adapters import adapted
from support.families import FAMILIES, NATIVE, OTHERS, build, model_type_of, skip_if_lacking, true_routes
from support.one_rank import generate_here
from support.score_checks import check_group_is_scored
from transformers import AutoConfig, AutoModelForCausalLM

from rollout import Engine, InvalidRequest, SamplingParams, SyncError
from rollout.kernels.reference import ReferenceOps
from rollout.models.registry import read_config
from rollout.protocol.options import EngineOptions
from rollout.worker.memory_plan import MemoryNeeds
from trainer_bridge import RolloutClient

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

QUICK = {"deepseek_v3", "gemma4_text", "gpt2"}
SIMULATED = QUICK | {"gemma4_moe", "gpt_oss", "qwen3_5_moe_text"}  # their `cuda` tests also run on simulated GPUs
# These run no op that another family does not, so one engine with two ranks checks all that is their own.
KIN = {"deepseek_v2", "glm4_moe_lite", "sarvam_mla", "youtu", "gemma3_text", "gemma4_unified_text"}
MAIN = [family for family in NATIVE if family not in KIN]

TEXT = np.random.RandomState(0).randint(3, VOCAB, 560).tolist()  # more than one step takes on CPU
LONG_PROMPTS = [TEXT[100:175], TEXT[200:261], TEXT[300:364]]  # beyond every window, and the switch of long RoPE
KV_CACHE_TOKENS = 640
BRIEF = SamplingParams(n=2, max_tokens=6, seed=0, temperature=0.8, ignore_eos=True)


def start(family, folder, **options):
    skip_if_lacking(family)
    staging = options["device"] == "cpu"  # a GPU adds the memory of the staged weights to the cache
    return Engine(saved(build(family), folder), staging=staging, **options)


def check_every_position(engine, model):
    """Goes past each window and chunk size, and the size of a step."""
    prompt = TEXT[: engine.status().max_model_len - BRIEF.max_tokens]
    (sample,) = assert_serves(engine, model, replace(BRIEF, n=1, prompt_logprobs=True), [prompt])
    with torch.no_grad():
        truth = model(torch.tensor([prompt])).logits[0].log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]
    torch.testing.assert_close(torch.tensor(sample.prompt_logprobs[1:]), truth, atol=1e-3, rtol=0)
    check_group_is_scored(engine, model, TEXT)


def check_preemption(engine, model, same_bits):
    has_routes = bool(engine.status().mixture_layers)
    params = replace(BRIEF, n=7, max_tokens=40, return_routed_experts=has_routes)
    before = engine.status().preemptions
    samples = assert_serves(engine, model, params, LONG_PROMPTS)
    assert engine.status().preemptions > before
    if has_routes:
        assert_routes(model, samples)
    else:
        with pytest.raises(InvalidRequest, match="return_routed_experts"):
            engine.generate(PROMPTS, replace(params, return_routed_experts=True))
    if same_bits:
        engine.sleep()  # which empties the cache
        engine.wake()
        for sample in samples[::-7]:  # the last of each group, which are preempted first
            assert bits(engine.generate([sample.prompt_ids], replace(params, n=1, seed=sample.seed))) == bits([sample])


def check_second_turn(engine, model, same_bits):
    params = replace(BRIEF, n=1)
    (first,) = engine.generate([TEXT[400:465]], replace(params, max_tokens=35))
    history = first.prompt_ids + first.token_ids + TEXT[:9]
    before = engine.status().computed_tokens
    second = assert_serves(engine, model, params, [history])
    assert engine.status().computed_tokens - before < len(first.token_ids)
    if same_bits:
        engine.sleep()
        engine.wake()
        assert bits(engine.generate([history], params)) == bits(second)


def check_syncs(engine, family, folder, transports):
    for seed, transport in enumerate(transports, 1):
        model = build(family, seed)
        assert engine.update_weights(model, transport=transport).verified
        assert_serves(engine, model, BRIEF)
    live = engine.status().fingerprint
    engine.update_weights_from_disk(saved(model, folder / "again"))
    assert engine.status().fingerprint == live, "the form on disk must give the same weights as the one in memory"
    # PEFT's wrapper of a router hides its score bias, which older versions of transformers read from outside.
    takes_router = not any(hasattr(module, "route_tokens_to_experts") for module in model.modules())
    trainer = adapted(model) if takes_router else adapted(model, target_modules=["o_proj", "down_proj"])
    engine.update_weights(trainer)
    assert_serves(engine, trainer, BRIEF)


def check_all(engine, family, folder, transports, same_bits=True):
    model = build(family)
    assert engine.status().implementation == (model_type_of(family) if family in NATIVE else "transformers")
    assert_serves(engine, model, BRIEF)
    check_every_position(engine, model)
    check_preemption(engine, model, same_bits)
    check_second_turn(engine, model, same_bits)
    check_syncs(engine, family, folder, transports)


def assert_routes(model, samples):
    for sample in samples:
        np.testing.assert_array_equal(np.sort(sample.routed_experts.numpy()), true_routes(model, sample))


@pytest.mark.parametrize(
    ("family", "device"),
    [pytest.param(family, "cpu", marks=[] if family in QUICK else [slow]) for family in [*MAIN, *OTHERS]]
    + [
        pytest.param(family, "cuda", marks=[pytest.mark.cuda] + ([] if family in SIMULATED else [slow]))
        for family in FAMILIES
    ],
)
def test_each_family_matches_from_disk_and_after_a_sync(family, device, tmp_path, caplog):
    caplog.set_level(logging.INFO, "rollout")
    with start(family, tmp_path, device=device, kv_cache_tokens=KV_CACHE_TOKENS) as engine:
        assert ("runs natively" if family in NATIVE else "runs through transformers") in caplog.text
        check_all(engine, family, tmp_path, ("ipc", "http"), same_bits=device == "cpu" and family in NATIVE)


@slow
@pytest.mark.cuda
@pytest.mark.parametrize("family", MAIN)
def test_each_native_family_has_the_same_bits_in_any_batch_on_a_gpu(family, tmp_path):
    with start(family, tmp_path, device="cuda", deterministic=True, kv_cache_tokens=KV_CACHE_TOKENS) as engine:
        check_preemption(engine, build(family), same_bits=True)
        check_second_turn(engine, build(family), same_bits=True)


REAL_HEADS = {  # as in the published models, since a GPU's tiles depend on them
    "gemma2": {"head_dim": 256, "query_pre_attn_scalar": 256, "attn_logit_softcapping": 50.0},
    "gemma4_text": {"head_dim": 256, "global_head_dim": 512, "num_attention_heads": 8, "num_key_value_heads": 1},
    "gemma4_moe": {"head_dim": 256, "global_head_dim": 512, "num_attention_heads": 8, "num_key_value_heads": 4},
    "glm4_moe": {"head_dim": 128, "num_attention_heads": 24},
    "glm4_moe_lite": {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 192, "v_head_dim": 256}
    | {"num_attention_heads": 20, "num_key_value_heads": 20},
    "gpt_oss": {"head_dim": 64, "num_attention_heads": 16, "intermediate_size": 360, "sliding_window": 128},
}


@slow
@pytest.mark.cuda
@pytest.mark.parametrize("family", REAL_HEADS)
def test_real_heads_in_bfloat16_are_as_close_to_float32_as_those_of_transformers(family, tmp_path):
    exact = build(family, **REAL_HEADS[family])
    for parameter in exact.parameters():
        parameter.data = parameter.data.bfloat16().float()
    settings = {"dtype": torch.bfloat16, "attn_implementation": "eager", "experts_implementation": "eager"}
    narrow = AutoModelForCausalLM.from_pretrained(saved(exact, tmp_path / "exact"), **settings)
    with Engine(saved(narrow, tmp_path / "narrow"), device="cuda", kv_cache_tokens=8192) as engine:
        samples = engine.generate([*PROMPTS, TEXT[:300]], replace(BRIEF, n=4, max_tokens=48, temperature=1))
    ours = torch.cat([gaps(exact, sample) for sample in samples])
    for sample in samples:
        sample.logprobs = true_distributions(narrow, sample)[range(48), sample.token_ids].tolist()
    theirs = torch.cat([gaps(exact, sample) for sample in samples])
    assert ours.quantile(0.8) <= 1.2 * theirs.quantile(0.8)  # the largest gaps come from a router's near ties


@slow
@pytest.mark.parametrize("family", NATIVE)
def test_each_native_family_matches_on_two_ranks(family, tmp_path):
    with start(family, tmp_path, device="cpu", tp_size=2, kv_cache_tokens=KV_CACHE_TOKENS) as engine:
        check_all(engine, family, tmp_path, ("ipc", "broadcast"))


@slow
@pytest.mark.triton
@pytest.mark.skipif(torch.cuda.is_available(), reason="the `cuda` tests run these kernels compiled")
@pytest.mark.parametrize("family", MAIN)
def test_each_native_family_matches_with_interpreted_triton(family, tmp_path):
    model = build(family)
    model.config.save_pretrained(tmp_path)
    samples = generate_here(tmp_path, model.state_dict(), "triton", TEXT[:35], max_tokens=2)
    assert max(gaps(model, sample).max() for sample in samples) < 1e-3


@slow
@pytest.mark.triton
@pytest.mark.parametrize("family", ["gpt2", "olmo2"])
def test_the_general_path_matches_with_triton(family, tmp_path):
    params = replace(BRIEF, max_tokens=3)
    with start(family, tmp_path, device=TRITON_DEVICE, kernels="triton", max_running=4) as engine:
        assert_serves(engine, build(family), params, PROMPTS[:2])
        engine.update_weights(model := build(family, seed=1))
        assert_serves(engine, model, params, PROMPTS[:1])


@slow
def test_real_gpt2_matches():
    model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2").eval()
    with Engine("openai-community/gpt2", device="cpu") as engine:
        assert_serves(
            engine, model, SamplingParams(n=2, max_tokens=12, seed=0), ["The capital of France is", "a" * 400]
        )


def test_routes_cover_cached_preempted_guessed_and_resumed_positions(tmp_path):
    model, params = (
        build("qwen2_moe"),
        SamplingParams(n=3, max_tokens=70, seed=0, ignore_eos=True, return_routed_experts=True),
    )
    with RolloutClient.launch(model, kv_cache_tokens=320) as client:
        assert bits(client.generate(PROMPTS, SamplingParams(max_tokens=1, seed=0)))  # leaves the prompts in the cache
        samples = client.generate(PROMPTS, params)
        assert client.status().preemptions and max(gaps(model, sample).max() for sample in samples) < 1e-3
        assert_routes(model, samples)
        alone = SamplingParams(max_tokens=70, seed=samples[0].seed, ignore_eos=True, return_routed_experts=True)
        assert client.generate(PROMPTS[:1], alone)[0].routed_experts == samples[0].routed_experts
        cut = samples[0].copy()
        cut.truncate(20)
        cut.finish_reason = "abort"
        assert client.generate([cut], params)[0].routed_experts == samples[0].routed_experts
        with pytest.raises(InvalidRequest, match="Resume samples unchanged"):
            client.generate([cut], SamplingParams())

        other = build("qwen2_moe", seed=1)
        name = "model.layers.1.mlp.experts.gate_up_proj"
        model.state_dict()[name][3, 21:] = other.state_dict()[name][3, 21:]
        client.update_weights_from_tensor(
            {"model.layers.1.mlp.experts.3.up_proj.weight": other.state_dict()[name][3, 21:]}
        )
        assert_serves(client, model)
        with pytest.raises(SyncError, match=r"Misshapen.*gate_up_proj"):
            client.update_weights_from_tensor({name: torch.zeros(5, 48, 42)})


OWN_CONFIG = """
from transformers import Phi3Config

class OwnConfig(Phi3Config):
    model_type = "own_phi"
"""


def test_long_rope_switches_as_transformers_generate_does_from_a_folder_with_its_own_config(tmp_path):
    model = build("phi3")
    config = json.loads((saved(model, tmp_path) / "config.json").read_text())
    (tmp_path / "own.py").write_text(OWN_CONFIG)
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"model_type": "own_phi", "auto_map": {"AutoConfig": "own.OwnConfig"}})
    )
    with Engine(tmp_path, device="cpu", trust_remote_code=True) as engine:
        assert engine.status().implementation == "phi3"
        prompts = [PROMPTS[1][:length] for length in (55, 60, 61, 75)]
        for sample in engine.generate(prompts, SamplingParams(n=2, max_tokens=12, seed=0, ignore_eos=True)):
            short = sample.copy()
            short.truncate(count := max(0, 61 - len(sample.prompt_ids)))
            assert gaps(model, sample)[count:].max() < 1e-3 and (not count or gaps(model, short).max() < 1e-3)


QWEN_72B = {"hidden_size": 8192, "intermediate_size": 24576, "num_hidden_layers": 80, "vocab_size": 152064}


@pytest.mark.parametrize(
    ("family", "fields", "ranks", "billions"),
    [
        ("mixtral", {}, 2, 46.7),
        ("qwen2", QWEN_72B | {"num_attention_heads": 64, "num_key_value_heads": 64}, 4, 72.3),
        ("deepseek_v3", {}, 4, 671.0),
    ],
)
def test_the_memory_plan_agrees_with_published_parameter_counts(family, fields, ranks, billions, tmp_path):
    AutoConfig.for_model(family, **fields).save_pretrained(tmp_path)
    config, ops = read_config(tmp_path, False), ReferenceOps(torch.device("cuda"), torch.bfloat16, torch.bfloat16)
    for size in (1, ranks):
        assert MemoryNeeds(EngineOptions(model=""), config, ops, size).weights * size == pytest.approx(
            2e9 * billions, rel=0.01
        )
