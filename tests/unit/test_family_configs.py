"""What is read from a config, and which configs the native code takes."""

import json

import pytest
import torch
import transformers
from support import PROMPTS, gaps
from support.families import NATIVE, build, skip_if_lacking
from support.one_rank import generate_here
from transformers import AutoConfig

from rollout import StartupError
from rollout.models import registry
from rollout.models.families.common import NotNative
from rollout.models.native import native_fields
from rollout.weights.model_config import config_differences, config_fields

DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e3, "factor": 2.0}


def written(folder, **fields):
    (folder / "config.json").write_text(json.dumps(fields))
    return folder


@pytest.mark.parametrize(
    ("model_type", "fields", "named"),
    [
        ("gemma2", {"hidden_activation": "gelu"}, "gelu"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"attn_logit_softcapping": 5.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"rope_scaling": DYNAMIC}, "dynamic"),
        ("gemma3", {"text_config": {"final_logit_softcapping": 5.0}}, "final_logit_softcapping"),
        ("gemma4_text", {"num_kv_shared_layers": 28}, "num_kv_shared_layers"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "rms_norm_eps in per_layer_config"),
        ("youtu", {"num_key_value_heads": 8}, "num_key_value_heads"),
        ("paligemma", {"text_config": {"model_type": "gemma2"}}, "paligemma"),
    ],
)
def test_a_setting_that_the_native_code_lacks_is_named(model_type, fields, named):
    with pytest.raises(NotNative, match=named):
        native_fields(AutoConfig.for_model(model_type, **fields))


def other_values(value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, float):
        return [1.5 * value + 0.1]
    return [True, 2.0] if value is None else []


@pytest.mark.slow
@pytest.mark.parametrize("family", NATIVE)
def test_no_switch_or_factor_of_a_config_is_ignored(family, tmp_path):
    skip_if_lacking(family)
    fields = config_fields(build(family).config)
    changes = [{name: other} for name, value in fields.items() for other in other_values(value)]
    num_matched = 0
    for change in changes:
        try:
            model = build(family, **change)
            model(torch.tensor([PROMPTS[1]]))
            model.config.save_pretrained(tmp_path)
        except Exception:  # transformers itself cannot run this
            continue
        try:
            native_fields(model.config)
            (sample,) = generate_here(tmp_path, model.state_dict(), "reference", PROMPTS[1], max_tokens=2, n=1)
        except (NotNative, StartupError):
            continue
        assert gaps(model, sample).max() < 1e-3, change
        num_matched += 1
    assert num_matched


@pytest.mark.parametrize(
    ("outer", "generation", "expected"),
    [
        ({}, None, ([7], torch.float16, True)),
        (
            {"eos_token_id": [7, 8], "dtype": "bfloat16", "tie_word_embeddings": False},
            {},
            ([7, 8], torch.bfloat16, False),
        ),
        ({"eos_token_id": [7, 8]}, {"eos_token_id": 9}, ([9], torch.float16, True)),
    ],
)
def test_a_multimodal_config_overrules_its_text_config(outer, generation, expected, tmp_path):
    text = {"eos_token_id": 7, "dtype": "float16", "tie_word_embeddings": True, "vocab_size": 300}
    written(tmp_path, model_type="gemma3", text_config=text, **outer)
    if generation is not None:
        (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    config = registry.read_config(tmp_path, trust_remote_code=False)
    assert (config.eos_ids, config.dtype, config.tie_word_embeddings) == expected
    assert (config.implementation, config.vocab_size) == ("gemma3_text", 300)
    assert not registry.read_config(tmp_path, False, tie_word_embeddings=False).tie_word_embeddings


def test_a_multimodal_config_is_compared_by_its_text_config():
    whole = AutoConfig.for_model("gemma3", text_config={"sliding_window": 9})
    assert not config_differences(config_fields(whole), config_fields(whole.text_config))
    (difference,) = config_differences(config_fields(whole), config_fields(AutoConfig.for_model("gemma3")))
    assert "sliding_window" in difference


def test_gemma_4_looks_the_placeholder_of_an_image_up_as_padding(tmp_path):
    text = build("gemma4_text", pad_token_id=0)
    placeholders = {"image_token_id": 5, "video_token_id": 6, "audio_token_id": 7}
    config = transformers.Gemma4Config(text_config=text.config, **placeholders)
    whole = transformers.Gemma4ForConditionalGeneration(config).eval()
    whole.model.language_model.load_state_dict(text.model.state_dict())
    config.save_pretrained(tmp_path)
    (sample,) = generate_here(tmp_path, text.state_dict(), "reference", [4, 5, 6, 7, 8], max_tokens=2, n=1)
    assert gaps(whole, sample).max() < 1e-3 < gaps(text, sample).max()


def test_a_family_that_transformers_lacks_names_the_version_that_has_it(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "CONFIG_MAPPING", {})
    with pytest.raises(StartupError, match=r"'gemma4_unified' needs transformers 5\.10 or newer"):
        registry.read_config(written(tmp_path, model_type="gemma4_unified"), trust_remote_code=False)
