"""gpt-oss's MXFP4 checkpoints against transformers, and LoRA on experts against PEFT."""

import copy
import json
import math

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import assert_serves, gaps, saved
from support.adapters import adapted, trained_bytes
from support.families import build
from transformers import AutoModelForCausalLM, Mxfp4Config
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from rollout import Adapter, Engine, SyncError
from rollout.kernels.cpu.mxfp4 import dequantize_transposed
from rollout.models.registry import read_config
from rollout.sync.checkpoint.checkpoint import Checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
PACKED = ["experts.gate_up_proj", "experts.down_proj"]
UNQUANTISED = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


def mxfp4_checkpoint(folder, seed=0):
    """Saves a random gpt-oss in the form that OpenAI publishes. Its down_proj is square, as theirs is."""
    saved(build("gpt_oss", seed, hidden_size=64, intermediate_size=64).bfloat16(), folder)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(tuple(PACKED))]:
        num_experts, in_features, out_features = tensors.pop(name).shape
        shape = (num_experts, out_features, in_features // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 124, shape, dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    del config["dtype"]
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": UNQUANTISED}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def dequantised(folder):
    settings = {"quantization_config": Mxfp4Config(dequantize=True), "experts_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, **settings)


def bare(trainer):
    return Adapter(peft.get_peft_model_state_dict(trainer), trainer.peft_config["default"])


def test_every_mxfp4_code_under_every_scale_is_what_transformers_makes_of_it():
    blocks = torch.arange(256, dtype=torch.uint8).view(16, 16).repeat(255, 1, 1)
    scales = torch.arange(255, dtype=torch.uint8)[:, None].repeat(1, 16)
    (expected,) = convert_moe_packed_tensors(blocks[None], scales[None]).cpu()
    values = torch.empty_like(expected)
    dequantize_transposed(blocks, scales, values)
    assert torch.equal(values.view(torch.int16), expected.view(torch.int16))
    dequantize_transposed(blocks, torch.full_like(scales, 255), values)
    assert values.isnan().all()


def test_mxfp4_is_refused_if_it_is_incomplete(tmp_path):
    file = mxfp4_checkpoint(tmp_path) / "model.safetensors"
    tensors, name = load_file(file), "model.layers.1.mlp.experts.gate_up_proj"
    scales = tensors.pop(f"{name}_scales")
    for named, others in {"without its scales": {}, "not MXFP4": {f"{name}_scales": scales.float()}}.items():
        save_file(tensors | others, file)
        with pytest.raises(SyncError, match=named):
            Checkpoint(tmp_path)


@pytest.mark.parametrize("tp_size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_gpt_oss_starts_from_mxfp4_and_takes_a_bfloat16_trainers_adapter_and_weights(tp_size, tmp_path):
    folder = mxfp4_checkpoint(tmp_path / "base")
    assert read_config(folder, False).dtype == torch.bfloat16  # in which memory is planned before a download
    with Engine(folder, device="cpu", tp_size=tp_size) as engine:
        assert engine.status().dtype == "bfloat16"
        samples = assert_serves(engine, dequantised(folder).float(), tolerance=5e-5)

        trainer = adapted(dequantised(folder), target_modules=[], target_parameters=PACKED)
        with torch.no_grad():
            for name, parameter in trainer.named_parameters():
                if "lora_B" in name:
                    parameter.mul_(2e-3)  # which is less than a step of bfloat16 for most weights
        exact = copy.deepcopy(trainer).float()
        assert max(gaps(exact, sample).max() for sample in samples) > 5e-4
        assert engine.update_weights(trainer).bytes == trained_bytes(exact)  # so the base has the same checksums
        assert_serves(engine, exact, tolerance=5e-5)

        exact = adapted(dequantised(folder).float(), 1, r=3, target_parameters=[*PACKED, "router.weight"])
        engine.update_weights(bare(exact))
        assert_serves(engine, exact)
        exact = adapted(dequantised(folder).float(), 2, target_modules=[], target_parameters=PACKED[1:])
        engine.update_weights_from_disk(saved(exact, tmp_path / "adapter"))
        assert_serves(engine, exact)

        other = dequantised(mxfp4_checkpoint(tmp_path / "other", seed=1))
        assert engine.update_weights(other).verified
        assert_serves(engine, other.float())


def per_expert_adapter(model, lora_ranks):
    """Returns an adapter under Mixtral's names on disk, as PEFT saved them with transformers 4, and merges it."""
    tensors = {}
    for (layer, expert, projection), lora_rank in lora_ranks.items():
        experts = model.model.layers[layer].mlp.experts
        gate, up = experts.gate_up_proj.data[expert].chunk(2)
        weight = {"w1": gate, "w3": up, "w2": experts.down_proj.data[expert]}[projection]
        linear = torch.nn.Linear(*reversed(weight.shape), bias=False)
        linear.weight.data.copy_(weight)
        layer_with_lora = adapted(torch.nn.Sequential(linear), len(tensors), r=lora_rank, target_modules=["0"])
        module = f"model.layers.{layer}.block_sparse_moe.experts.{expert}.{projection}"
        for name, factor in peft.get_peft_model_state_dict(layer_with_lora).items():
            tensors[name.replace(".0.", f".{module}.")] = factor
        weight.copy_(layer_with_lora.merge_and_unload()[0].weight.data)
    return tensors


@pytest.mark.parametrize("tp_size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_lora_on_packed_experts_and_on_single_ones_stays_unmerged(tp_size, tmp_path):
    base = saved(build("mixtral"), tmp_path / "base")
    with Engine(base, device="cpu", tp_size=tp_size) as engine:
        trainer = adapted(build("mixtral"), rank_pattern={"down_proj": 19}, target_parameters=PACKED)
        for weights in (trainer, bare(trainer)):
            assert engine.update_weights(weights).bytes == trained_bytes(trainer)
            assert_serves(engine, trainer)

        model = build("mixtral")
        for layer in model.model.layers:  # PEFT then swaps the factors' roles, as its older versions always did
            layer.mlp.experts.is_transposed = True
        swapped = adapted(model, 1, target_modules=[], target_parameters=PACKED)
        assert engine.update_weights(swapped).bytes == trained_bytes(swapped)
        assert_serves(engine, swapped)

        merged = build("mixtral")
        lora_ranks = {(0, expert, projection): 4 for expert in range(3) for projection in ("w1", "w2", "w3")}
        tensors = per_expert_adapter(merged, lora_ranks | {(1, 0, "w3"): 2, (1, 2, "w1"): 5})
        config = peft.LoraConfig(r=4, lora_alpha=6, base_model_name_or_path=str(base))
        engine.update_weights(Adapter(tensors, config))
        assert_serves(engine, merged)
        engine.update_weights(trainer)
        config.save_pretrained(tmp_path / "adapter")
        save_file(tensors, tmp_path / "adapter/adapter_model.safetensors")
        engine.update_weights_from_disk(tmp_path / "adapter")
        assert_serves(engine, merged)

        name = next(iter(tensors))
        packed = bare(trainer).tensors
        packed_name = next(name for name in packed if "experts.lora_B" in name)
        faults = [
            ("NaN", tensors | {name: tensors[name] * math.nan}),
            ("Misshapen", tensors | {name: tensors[name][:, 1:]}),
            ("Misshapen", packed | {packed_name: packed[packed_name][1:]}),
            ("no such weight", {key.replace("experts.2", "experts.3"): value for key, value in tensors.items()}),
            ("both for .* and for single experts", packed | tensors),
        ]
        for named, bad in faults:
            with pytest.raises(SyncError, match=named):
                engine.update_weights(Adapter(bad, trainer.peft_config["default"]))
        assert_serves(engine, merged)
