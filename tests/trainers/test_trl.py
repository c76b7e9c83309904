"""Stock TRL trainers on the engine. TRL itself measures the gap between the engine's logprobs and its own."""

import json
import re
import statistics
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from support import SMOL, assert_serves, free_port, ranks_under, saved, serving, tiny_model
from support.chat_models import chat_tokenizer
from support.word_models import word_model_folder

from rollout import InvalidRequest, InvalidState, RolloutError, SamplingParams
from trainer_bridge import RolloutClient, grpo

pytestmark = pytest.mark.trl
WORD_PROMPTS = [[5, 6, 7], [9] * 20]


@pytest.fixture(scope="module", autouse=True)
def _imports():
    """Late, as TRL takes seconds to import and other targets collect this file too."""
    global trl, bridge, tiny, GAP, logged
    import trl
    from support import trl_trainers as tiny
    from support.trl_trainers import GAP, logged

    import trainer_bridge.trl as bridge


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return word_model_folder(tmp_path_factory.mktemp("words"))


@pytest.fixture(scope="module")
def client(folder):
    with serving(folder, "--device", "cpu", "--max-model-len", 256) as server, RolloutClient(server.url) as client:
        yield client


@pytest.fixture
def build(folder, tmp_path):
    return lambda *arguments, **settings: tiny.tiny_trainer(folder, tmp_path, *arguments, **settings)


def assert_on_policy(trainer, steps=3):
    gaps = logged(trainer, f"{GAP}/max")
    assert len(gaps) == steps and max(gaps) < 1e-4 and min(logged(trainer, "grad_norm")) > 0


@pytest.mark.timeout(1200)
def test_grpo_learns_the_demos_task(tmp_path):
    from datasets import Dataset

    def reward(completions, completion_ids, answer, **_):
        numbers = [re.findall(r"\d+", completion[0]["content"])[-1:] for completion in completions]
        ended = [ids[-1] in trainer.eos_token_ids for ids in completion_ids]
        return [float(end and last == [str(right)]) for end, last, right in zip(ended, numbers, answer, strict=True)]

    rows = [{"prompt": grpo.question(a, b), "answer": a + b} for a in range(1, 10) for b in range(1, 10)]
    sizes = {"max_steps": 15, "per_device_train_batch_size": 16, "num_generations": 8, "max_completion_length": 12}
    config = trl.GRPOConfig(str(tmp_path), learning_rate=2e-5, **tiny.PLAIN | sizes)
    trainer = trl.GRPOTrainer(SMOL, reward, config, Dataset.from_list(rows))
    with bridge.attach(trainer):
        trainer.train()
    rewards = logged(trainer, "reward")
    assert rewards[0] < 0.4 and statistics.mean(rewards[-5:]) > 0.7
    assert max(logged(trainer, f"{GAP}/mean")) < 1e-4


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.7, "top_k": 5, "top_p": 0.9, "min_p": 0.02},
        {"gradient_accumulation_steps": 2, "beta": 0.1, "activation_checkpointing": True},
        {"generation_kwargs": {"top_k": 4, "max_new_tokens": 3, "do_sample": True}},
    ],
    ids=str,
)
def test_the_engine_follows_the_trainer(build, client, settings, monkeypatch):
    trainer = build(**settings)
    monkeypatch.setattr(client, "update_weights", Mock(wraps=client.update_weights))
    with bridge.attach(trainer, client):
        trainer.train()
    assert_on_policy(trainer)
    assert [call.kwargs["version"] for call in client.update_weights.call_args_list] == [0, 1, 2]
    lengths = [len(ids) for _, completions in trainer.drawn for ids in completions]
    assert max(lengths) == (3 if "generation_kwargs" in settings else 8)
    assert all(len(set(map(tuple, completions[:4]))) > 1 for _, completions in trainer.drawn)


def test_generation_kwargs_choose_where_samples_end(build, client):
    trainer = build(max_steps=1, max_completion_length=40, generation_kwargs={"eos_token_id": 7})
    bridge.attach(trainer, client)
    trainer.train()
    completions = trainer.drawn[0][1]
    assert all(7 not in ids[:-1] and (ids[-1] == 7 or len(ids) == 40) for ids in completions)
    assert any(2 in ids[:-1] for ids in completions)


def test_a_regex_holds_and_trl_reproduces_the_logprobs_under_it(tmp_path):
    tokenizer = chat_tokenizer("qwen3")
    folder = saved(
        tokenizer, saved(tiny_model(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id), tmp_path)
    )
    settings = {"vllm_structured_outputs_regex": "[a-f]{2,5}", "chat_template_kwargs": {"enable_thinking": False}}
    trainer = tiny.tiny_trainer(folder, tmp_path, generation_kwargs={"min_new_tokens": 3}, **settings)
    with bridge.attach(trainer):
        trainer.train()
    texts = [tokenizer.decode(ids) for _, completions in trainer.drawn for ids in completions]
    assert all(re.fullmatch(r"[a-f]{3,5}<\|im_end\|>", text) for text in texts)
    assert max(logged(trainer, f"{GAP}/max")) < 1e-4


def test_rloo_takes_steps(build, client):
    trainer = build("RLOO", top_k=8, repetition_penalty=1.2)
    backend = bridge.attach(trainer, client)
    trainer.train()
    assert client.status().version == 2 and min(logged(trainer, "grad_norm")) > 0
    backend.sync_weights()
    assert_serves(client, trainer.model, prompts=WORD_PROMPTS)


@pytest.mark.parametrize("adapter", [False, True], ids=["full", "lora"])
def test_a_colocated_engine_sleeps_while_the_trainer_works(build, adapter):
    trainer = build(given=tiny.LORA if adapter else {}, vllm_enable_sleep_mode=True, beta=0.1, max_steps=3)
    others, states = ranks_under(), []
    trainer.model.get_decoder().register_forward_hook(lambda *_: states.append(backend.client.status()))
    with bridge.attach(trainer) as backend:
        trainer.train()
        assert trainer.evaluate()[f"eval_{GAP}/max"] < 1e-4
        assert backend.last_sync.bytes == sum(p.nbytes for p in trainer.model.parameters() if p.requires_grad)
        assert {(state.asleep, state.has_weights) for state in states} == {(True, adapter)}
        backend.sync_weights()
        assert_serves(backend.client, trainer.model, prompts=WORD_PROMPTS)
    assert_on_policy(trainer)
    assert ranks_under() == others


@pytest.mark.parametrize(("settings", "share"), [({}, None), ({"vllm_gpu_memory_utilization": 0.45}, 0.45)])
def test_a_chosen_share_of_the_gpu_reaches_the_engine(build, settings, share):
    options = bridge.settings.engine_options(build(**settings))
    assert (options["gpu_memory_utilization"], options["colocated"]) == (share, True)


def test_a_colocated_engine_sleeps_unasked_only_if_memory_is_tight(build, monkeypatch):
    for free_after_launch, sleeps in ((0.9e9, False), (0.4e9, True)):
        answers = iter([1e9, free_after_launch])
        monkeypatch.setattr(bridge.backend, "free_bytes", lambda *_, answers=answers: next(answers))
        trainer = build(max_steps=1, bf16=sleeps)
        with bridge.attach(trainer) as backend:
            trainer.train()
            status = backend.client.status()
        assert (status.asleep, status.dtype) == (sleeps, "bfloat16" if sleeps else "float32")


def test_evaluation_sees_weights_that_changed_while_the_step_did_not(build, client):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "num_tokens", "greater_is_better": False}
    trainer = build(eval_strategy="steps", eval_steps=1, save_strategy="steps", save_steps=1, **best)
    bridge.attach(trainer, client)
    gaps = [trainer.evaluate()[f"eval_{GAP}/max"]]
    trainer.model.load_state_dict(tiny_model(seed=1, vocab_size=16).state_dict())
    gaps.append(trainer.evaluate()[f"eval_{GAP}/max"])
    trainer.train()
    assert trainer.state.best_global_step == 1
    trainer.evaluate()
    assert_on_policy(trainer)
    assert max(gaps + logged(trainer, f"eval_{GAP}/max")) < 1e-4 and len(logged(trainer, f"eval_{GAP}/max")) == 4


def test_a_resumed_run_draws_what_an_unbroken_one_did(build, client, tmp_path):
    whole = build(max_steps=4, save_strategy="steps", save_steps=2)
    bridge.attach(whole, client)
    whole.train()
    resumed = build(max_steps=4)
    bridge.attach(resumed, client)
    resumed.train(str(tmp_path / "checkpoint-2"))
    assert resumed.drawn == whole.drawn[2:] and len(resumed.drawn) == 2
    assert_on_policy(resumed, steps=4)


def test_tool_turns_keep_logprobs_and_masks(build, client):
    trainer = build(given={"tools": [tiny.add]}, top_k=12, **tiny.TOOLS)
    bridge.attach(trainer, client)
    trainer.train()
    assert_on_policy(trainer)
    assert max(logged(trainer, "tools/call_frequency")) > 0 == max(logged(trainer, "tools/failure_frequency"))


def test_a_tool_result_that_would_overflow_the_context_is_dropped(build):
    given = {"tools": [tiny.add], "train_dataset": tiny.CHATS.select([0] * 8)}
    probe = build(given=given)
    (prompt,), _ = probe._tokenize_prompts([tiny.CHATS[0]["prompt"]])
    trainer = build(given=given, vllm_max_model_length=len(prompt) + 12, **tiny.TOOLS)
    trainer.processing_class.add_tokens(["w9"])  # which only the trainer's tokenizer then finds inside a word
    with bridge.attach(trainer) as backend:
        trainer.train()
        assert backend.client.generate(["w8w9"])[0].prompt_ids == [8, 9]
    assert_on_policy(trainer)
    assert max(logged(trainer, "tools/call_frequency")) > 0
    assert max(len(ids) for _, completions in trainer.drawn for ids in completions) == 12


@pytest.mark.filterwarnings("ignore:You are using `rollout_func`")
@pytest.mark.parametrize("prompts", ["chat", "text"])
def test_rollout_func_gives_what_attach_does(build, client, prompts):
    data = {"train_dataset": tiny.CHATS.map(lambda row: {"prompt": row["prompt"][0]["content"]})}
    data = data if prompts == "text" else {}
    attached = build(given=data, vllm_importance_sampling_correction=False)
    bridge.attach(attached, client)
    attached.train()
    public = build(given=data | {"rollout_func": bridge.rollout_func(client)})
    public.train()
    assert public.drawn == attached.drawn and len(public.drawn) == 3 and client.status().version == 2


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"generation_kwargs": {"num_beams": 2, "typical_p": 0.5}}, "num_beams, typical_p"),
        ({"generation_kwargs": {"structured_outputs": {"structural_tag": "a"}}}, "structural_tag"),
        ({"generation_kwargs": {"presence_penalty": 0.5}}, "presence_penalty"),
        ({"repetition_penalty": 1.2}, "repetition_penalty"),
        ({"generation_kwargs": {"temperature": 0.5}}, "temperature"),
        ({"loss_type": "vespo"}, "vespo"),
        ({"top_k": 3, "off_policy_mask_threshold": 0.5, "vllm_importance_sampling_correction": False}, "off_policy"),
    ],
    ids=str,
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(build, client, settings, named):
    trainer = build(**settings)
    with pytest.raises(InvalidRequest, match=named):
        bridge.attach(trainer, client)
    assert not trainer.use_vllm


def test_wrong_calls_are_refused(build, client):
    trainer = build()
    with pytest.raises(InvalidRequest, match="not a LlamaForCausalLM"):
        bridge.attach(trainer.model)
    with pytest.raises(InvalidRequest, match="or else options"):
        bridge.attach(trainer, client, tp_size=2)
    with pytest.raises(InvalidRequest, match="tp_sise"):
        bridge.attach(trainer, tp_sise=2)
    backend = bridge.attach(trainer, client)
    with pytest.raises(InvalidRequest, match="attach once"):
        bridge.attach(trainer, client)
    with pytest.raises(InvalidRequest, match="images"):
        backend.generate([[5]], [[torch.zeros(3)]], 1)


def test_foreign_weights_and_short_contexts_are_errors(build, client):
    trainer = build(generation_kwargs={"ignore_eos": True})
    backend = bridge.attach(trainer, client)
    with pytest.raises(InvalidRequest, match="max_model_len of 256"):
        backend.complete([[5] * 252])
    with pytest.raises(RolloutError, match="Prompt 1 failed"):
        backend.complete([[5], [5] * 300])
    client.update_weights(tiny_model(seed=1, vocab_size=16), version=0)
    assert client.generate([[5]], SamplingParams(max_tokens=1))[0].weight_versions == [0]
    with pytest.raises(InvalidState, match="weights of step 0"):
        backend.complete([[5]])
    backend.complete([[5]])
    assert_serves(client, trainer.model, prompts=WORD_PROMPTS)


def test_two_processes_share_one_engine(folder, tmp_path):
    job = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    script = [Path(tiny.__file__), folder, tmp_path]
    subprocess.run([sys.executable, "-m", "torch.distributed.run", *map(str, job + script)], check=True)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first["url"] == second["url"] and first["version"] == second["version"] == 2
    assert len(first["gaps"]) == 5 and max(first["gaps"]) < 1e-4 and max(first["calls"]) > 0
    assert first["drawn"][-1][1][-2:] != second["drawn"][-1][1][:2]
    assert (first["uneven"], second["uneven"]) == ([0, 1], [2, 0])
