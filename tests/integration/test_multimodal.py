"""Multimodal models on text, against transformers: their names on disk, syncs, adapters and chat templates."""

import json
import sys
from types import SimpleNamespace

import peft
import pytest
import safetensors.torch
import torch
from support import ROOT, assert_serves, output_of, saved, tiny_model
from support.adapters import adapted
from support.multimodal import tiny_llava
from support.word_models import word_tokenizer
from transformers import AutoModelForImageTextToText

from rollout import Adapter, Engine, InvalidRequest, SamplingParams, SyncError
from rollout.frontend.tokenizer import Tokenizer
from trainer_bridge import RolloutClient
from trainer_bridge.episodes import Episode
from trainer_bridge.parity import check_parity

CHAT = [{"role": "user", "content": "w9 w10"}]
# Like LLaVA's, it shows nothing of a content that is a string.
TEMPLATE_FOR_PARTS = (
    "{% for message in messages %}{{ message.role }} "
    "{% for part in message.content | selectattr('type', 'equalto', 'text') %}{{ part.text }} {% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}assistant{% endif %}"
)
CHAT_IDS = [5, 9, 10, 6]


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    folder = saved(tiny_llava(), tmp_path_factory.mktemp("llava"))
    with Engine(folder, device="cpu") as engine:
        assert engine.status().implementation == "llama"
        assert_serves(engine, tiny_llava())
        yield engine


def test_a_sync_comes_from_the_whole_model_or_its_language_model_and_sends_no_tower(llava):
    alone = llava.update_weights(tiny_model(seed=1))
    assert_serves(llava, tiny_llava(1))
    assert llava.update_weights(tiny_llava(2)).bytes == alone.bytes
    assert_serves(llava, tiny_llava(2))
    llava.update_weights(tiny_llava(3).model.language_model)  # whose head is tied
    assert_serves(llava, tiny_llava(3))


def test_folders_and_names_on_disk_are_taken_from_either_model(llava, tmp_path):
    llava.update_weights_from_disk(saved(tiny_model(seed=4), tmp_path / "alone"))
    assert_serves(llava, tiny_llava(4))
    llava.update_weights(safetensors.torch.load_file(saved(tiny_llava(5), tmp_path / "whole") / "model.safetensors"))
    assert_serves(llava, tiny_llava(5))
    with pytest.raises(SyncError, match=r"another config.*rms_norm_eps"):
        llava.update_weights_from_disk(saved(tiny_llava(rms_norm_eps=0.1), tmp_path / "other"))


def test_unknown_and_missing_tensors_are_still_refused(llava, tmp_path):
    weights = tiny_llava().state_dict()
    for name in ("model.language_model.layers.0.extra.weight", "model.extra.weight", "model.vision_tower_2.weight"):
        with pytest.raises(SyncError, match=r"Unknown tensors: .*(extra|tower_2)"):
            llava.update_weights(weights | {name: torch.ones(3)})
    del weights["model.language_model.norm.weight"]
    with pytest.raises(SyncError, match=r"Missing tensors: model.norm.weight"):
        llava.update_weights(weights)

    file = saved(tiny_llava(), tmp_path) / "model.safetensors"
    scale = {"language_model.model.layers.0.mlp.up_proj.weight_scale": torch.ones(1)}
    safetensors.torch.save_file(safetensors.torch.load_file(file) | scale, file)
    with pytest.raises(SyncError, match=r"Unknown tensors: .*weight_scale"):
        llava.update_weights_from_disk(tmp_path)


def test_an_adapter_applies_without_what_it_has_for_the_towers(llava, tmp_path):
    base = AutoModelForImageTextToText.from_pretrained(saved(tiny_llava(6), tmp_path / "base"))
    model = adapted(base, target_modules="all-linear")
    assert any("vision_tower" in name for name in peft.get_peft_model_state_dict(model))
    llava.update_weights(model)
    assert_serves(llava, model)
    from_module = llava.status().fingerprint

    llava.update_weights(tiny_llava(6))
    llava.update_weights(Adapter(peft.get_peft_model_state_dict(model), model.peft_config["default"]))
    assert llava.status().fingerprint == from_module
    llava.update_weights(tiny_llava(7))
    llava.update_weights_from_disk(saved(model, tmp_path / "adapter"))
    assert llava.status().fingerprint == from_module


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_a_processors_template_renders_text_and_images_are_refused(file, tmp_path):
    word_tokenizer(16).save_pretrained(tmp_path)
    (tmp_path / file).write_text(json.dumps({"chat_template": TEMPLATE_FOR_PARTS}))
    tokenizer = Tokenizer(tmp_path, trust_remote_code=False)
    assert tokenizer.encode(0, CHAT) == CHAT_IDS
    with_tools = SamplingParams(tools=[{"type": "function", "function": {"name": "w11"}}])
    assert tokenizer.encode(0, CHAT, with_tools) == word_tokenizer(16).apply_chat_template(
        CHAT, tools=with_tools.tools, add_generation_prompt=True, return_dict=False
    )
    with pytest.raises(InvalidRequest, match=r"only text.*'image'"):
        tokenizer.encode(0, [{"role": "user", "content": [{"type": "image", "image": "cat.png"}]}])


def test_an_episode_takes_a_processor():
    processor = SimpleNamespace(tokenizer=word_tokenizer(16), chat_template=TEMPLATE_FOR_PARTS)
    assert Episode(processor, CHAT).prompt_ids == CHAT_IDS
    assert processor.tokenizer.chat_template == word_tokenizer(16).chat_template


@pytest.mark.slow
def test_launch_serves_a_multimodal_model_with_a_head_of_its_own():
    model = adapted(tiny_llava(tie_word_embeddings=False), target_modules="all-linear")
    with RolloutClient.launch(model) as client:
        assert check_parity(client, model).max < 1e-3


@pytest.mark.slow
def test_the_sweep_matches_types_whose_checkpoints_need_converting(tmp_path):
    types = ["qwen3_vl_moe", "hrm_text", "deepseek_v4", "aya_vision"]
    output_of(sys.executable, ROOT / "benchmarks/model_sweep.py", *types, "--folder", tmp_path)
    results = {name: json.loads((tmp_path / name / "result.json").read_text()) for name in types}
    assert {name: result["outcome"] for name, result in results.items()} == dict.fromkeys(types, "match"), results
