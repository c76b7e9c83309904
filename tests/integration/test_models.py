"""Logprobs against transformers, before and after real optimizer steps."""

import json
from functools import partial

import pytest
import torch
from support import PROMPTS, SMOL, VOCAB, assert_serves, bits, gaps, saved, tiny_model, train_step
from support.families import DENSE, ROPE
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from rollout import Engine, InvalidRequest, SamplingParams, StartupError
from rollout.models.registry import read_config
from rollout.models.sharding import shard_of
from trainer_bridge import RolloutClient

SETTINGS = [
    {"temperature": 1},
    {"temperature": 0},
    {"temperature": 0.4},
    {"temperature": 1.6, "top_k": 20},
    {"temperature": 0.8, "top_p": 0.7},
    {"top_k": 50, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.4},
]


def follows_training(engine, model, prompts, folder, rate, max_tokens):
    def check(settings):
        for each in settings:
            samples = assert_serves(engine, model, SamplingParams(max_tokens=max_tokens, seed=3, **each), prompts)
        return samples

    check(SETTINGS)
    updates = [partial(engine.update_weights, model, transport=name) for name in ("ipc", "broadcast", "http")]
    updates.append(lambda: engine.update_weights_from_disk(saved(model, folder, max_shard_size=folder_shards(model))))
    for version, update in enumerate(updates, 1):
        samples = check(SETTINGS[:1])
        train_step(model, samples, rate)
        assert gaps(model, samples[0]).max() > 1e-2, "the step is too small to show a skipped sync"
        assert update().version == version
        assert set(check(SETTINGS[version:][:2])[0].weight_versions) == {version}


def folder_shards(model):
    return 4 * model.num_parameters() // 3


@pytest.mark.parametrize("family", DENSE)
def test_each_family_matches_transformers(family, device, tmp_path):
    model = tiny_model(family, **DENSE[family])
    with Engine(saved(model, tmp_path / "start"), device=device) as engine:
        follows_training(engine, model, PROMPTS, tmp_path / "step", rate=1e-3, max_tokens=40)


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_ranks_match_transformers(ranks, tmp_path):
    model = tiny_model("llama", **DENSE["llama"] | {"tie_word_embeddings": ranks == 2})
    with Engine(saved(model, tmp_path / "start"), device="cpu", tp_size=ranks) as engine:
        follows_training(engine, model, PROMPTS, tmp_path / "step", rate=1e-3, max_tokens=4)
        params = SamplingParams(max_tokens=5, seed=1)
        assert bits(engine.generate(PROMPTS[:1], params)) == bits(engine.generate(PROMPTS, params)[:1])


@pytest.mark.slow
def test_smollm2_matches_transformers(tmp_path):
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32),
        AutoTokenizer.from_pretrained(SMOL),
    )
    prompts = [[{"role": "user", "content": "Name three rivers."}], "def fibonacci(n):"]
    with RolloutClient.launch(SMOL, device="cpu", dtype="float32") as client:
        chat, plain = client.generate(prompts, SamplingParams(temperature=0, max_tokens=12))
        assert chat.prompt_ids == tokenizer.apply_chat_template(prompts[0], add_generation_prompt=True)["input_ids"]
        assert plain.prompt_ids == tokenizer(prompts[1]).input_ids
        expected = model.generate(torch.tensor([chat.prompt_ids]), do_sample=False, max_new_tokens=12)
        assert chat.prompt_ids + chat.token_ids == expected[0].tolist()
        assert chat.text == tokenizer.decode(chat.token_ids, skip_special_tokens=True)
        follows_training(client, model, prompts, tmp_path, rate=2e-5, max_tokens=8)


@pytest.mark.parametrize(
    ("family", "kind", "length"),
    [("llama", "linear", 128), ("llama", "dynamic", 128), ("olmo2", "linear", 128), ("olmo2", "dynamic", 32)],
)
def test_scaled_rope_lengthens_the_context(family, kind, length, tmp_path):
    model = tiny_model(family, max_position_embeddings=32, rope_parameters={"rope_type": kind} | ROPE)
    assert read_config(saved(model, tmp_path), trust_remote_code=False).max_positions == length


def test_dynamic_rope_scales_each_long_sample_for_the_length_that_it_may_reach(device, tmp_path):
    def fresh_model():  # transformers keeps the frequencies of the longest input that it has seen
        return tiny_model("qwen3", **DENSE["qwen3"] | {"max_position_embeddings": 48})

    with Engine(saved(fresh_model(), tmp_path), device=device) as engine:
        prompts = [PROMPTS[1][:length] for length in (20, 40, 70, 75)]
        for max_tokens in (12, 60):  # the second round must not use the KV that the first has left
            params = SamplingParams(n=2, max_tokens=max_tokens, seed=0, ignore_eos=True)
            for sample in engine.generate(prompts, params):
                ids = torch.tensor(sample.prompt_ids + sample.token_ids)
                drawn_short = min(max_tokens, max(0, 49 - len(sample.prompt_ids)))
                truth = []
                for length, tokens in ((48, slice(drawn_short)), (len(ids), slice(drawn_short, max_tokens))):
                    logprobs = fresh_model()(ids[None, :length]).logits[0, len(sample.prompt_ids) - 1 :].log_softmax(-1)
                    truth += [
                        row[id].item() for row, id in zip(logprobs[tokens], sample.token_ids[tokens], strict=True)
                    ]
                assert sample.logprobs == pytest.approx(truth, abs=1e-3)


def test_float16_checkpoint_runs_in_its_own_dtype_whatever_its_config_says(tmp_path):
    model = tiny_model().half()
    config = json.loads((saved(model, tmp_path) / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 8, 9], "temperature": 0.1, "top_k": 1}')
    with Engine(tmp_path, device="cpu") as engine:
        assert engine.status().dtype == "float16"
        exact = tiny_model()
        exact.load_state_dict(model.state_dict())
        samples = assert_serves(engine, exact, SamplingParams(n=30, max_tokens=100, seed=0), PROMPTS[:1])
    assert {sample.token_ids[-1] for sample in samples if sample.finish_reason == "stop"} == {7, 8, 9}


def test_a_config_alone_runs_on_random_weights_but_only_when_asked(tmp_path):
    tiny_model().config.save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=r"no safetensors.*initial_weights='random'"):
        Engine(tmp_path)
    with Engine(tmp_path, initial_weights="random", dtype=torch.bfloat16) as engine:
        (sample,) = engine.generate([[1, 2]], SamplingParams(max_tokens=50, ignore_eos=True, seed=0))
    assert len(set(sample.token_ids)) > 20 and max(sample.token_ids) < VOCAB


@pytest.mark.parametrize(
    ("family", "fields", "named"),
    [
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ("qwen3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("deepseek_v3", {"topk_method": "greedy"}, "topk_method"),
        ("t5", {}, "has an encoder"),
        ("distilbert", {}, "is an encoder"),
        ("bert", {"num_hidden_layers": 1}, "is not causal"),
    ],
)
def test_maths_that_we_lack_is_refused_by_name(family, fields, named, tmp_path):
    AutoConfig.for_model(family, **fields).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=named):
        read_config(tmp_path, trust_remote_code=False)


def test_an_impossible_tp_size_lists_the_possible_ones(tiny_folder):
    with pytest.raises(StartupError, match="can: 1, 2, 4"):
        shard_of(read_config(tiny_folder, trust_remote_code=False), 0, 3)


@pytest.mark.parametrize("option", [{"dtype": "int8"}, {"tp_size": 0}, {"device": "tpu"}, {"max_len": 5}], ids=str)
def test_a_bad_option_is_named(option, tiny_folder):
    with pytest.raises(InvalidRequest, match=next(iter(option))):
        Engine(tiny_folder, **option)


def test_a_missing_model_is_named(tmp_path):
    with pytest.raises(StartupError, match="neither a folder"):
        Engine(tmp_path / "absent")
    with pytest.raises(StartupError, match=r"no config\.json"):
        Engine(tmp_path)
