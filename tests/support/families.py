"""Tiny configs of the model families, and the experts that transformers chooses in them."""

import json

import pytest
import torch
import transformers
from packaging.version import Version

from rollout.models import families as engine_families
from support import tiny_model

EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 21, "tie_word_embeddings": False}

YARN = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 4.0, "original_max_position_embeddings": 32}

LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e3, "short_factor": [1, 1.5, 2], "long_factor": [2, 5, 9]}

LATENT = {"kv_lora_rank": 20, "qk_rope_head_dim": 6, "qk_nope_head_dim": 10, "v_head_dim": 7, "num_key_value_heads": 4}

GROUPS = {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3, "moe_intermediate_size": 9}

ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 20, "head_dim": 16}

GEMMA4 = ALTERNATING | {"global_head_dim": 32, "final_logit_softcapping": 3.0}

KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}

HYBRID = {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "num_hidden_layers": 3}

DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 10}

QWEN3_5 = HYBRID | DELTA_NET | {"linear_value_head_dim": 7, "head_dim": 16}

# Each is named by its `model_type`, unless it gives one.
NATIVE = {
    "mixtral": {"num_local_experts": 3, "sliding_window": 20},
    "qwen2_moe": EXPERTS
    | {"shared_expert_intermediate_size": 30, "use_sliding_window": True, "sliding_window": 37, "max_window_layers": 2},
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True, "head_dim": 16, "num_hidden_layers": 3, "mlp_only_layers": [1]},
    "deepseek_v3": LATENT
    | GROUPS
    | {"q_lora_rank": 14, "first_k_dense_replace": 1, "num_hidden_layers": 3, "max_position_embeddings": 128}
    | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.8}},
    "phi3": {"sliding_window": 50, "original_max_position_embeddings": 60, "partial_rotary_factor": 0.5}
    | {"rope_parameters": LONG_ROPE},
    "glm4_moe": GROUPS | {"head_dim": 16, "use_qk_norm": True, "attention_bias": True, "routed_scaling_factor": 1.5},
    "glm4_moe_lite": LATENT
    | GROUPS
    | {"q_lora_rank": 14, "mlp_layer_types": ["sparse", "dense"], "n_group": 1, "topk_group": 1},
    "deepseek_v2": LATENT
    | GROUPS
    | {"q_lora_rank": None, "topk_method": "group_limited_greedy", "routed_scaling_factor": 3.0, "mlp_bias": True}
    | {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    "sarvam_mla": LATENT | GROUPS,
    "youtu": LATENT | {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True},
    # Of transformers' kinds of attention, the default one does not cap scores.
    "gemma2": ALTERNATING
    | {"attn_logit_softcapping": 0.7, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 9}
    | {"attn_implementation": "eager"},
    "gemma3_text": ALTERNATING
    | {"query_pre_attn_scalar": 9, "rope_local_base_freq": 50.0}
    | {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "gemma4_text": GEMMA4
    | {"num_hidden_layers": 4, "layer_types": ALTERNATING["layer_types"] * 2}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    | {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": 215},
    "gemma4_moe": GEMMA4
    | KEYS_AS_VALUES
    | {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0}
    | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 21},
    "gemma4_unified_text": GEMMA4 | KEYS_AS_VALUES | {"attention_bias": True, "tie_word_embeddings": False},
    "gpt_oss": {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 37, "swiglu_limit": 1.0}
    | {"head_dim": 16, "sliding_window": 20, "max_position_embeddings": 128, "tie_word_embeddings": False}
    | {"rope_parameters": YARN | {"truncate": False}},
    "qwen3_5_text": QWEN3_5 | {"attention_bias": True},
    "qwen3_5_moe_text": QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 30, "linear_num_value_heads": 2},
    "qwen3_next": QWEN3_5
    | EXPERTS
    | {"shared_expert_intermediate_size": 30, "mlp_only_layers": [1], "linear_conv_kernel_dim": 3},
}

OTHERS = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "olmo2": {"tie_word_embeddings": False},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "gpt_neox": {"tie_word_embeddings": False},
    "llama": {"hidden_act": "gelu"},
    "minimax_m2": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16},
}

FAMILIES = NATIVE | OTHERS


def model_type_of(family):
    return FAMILIES[family].get("model_type", family)


def skip_if_lacking(family):
    """Skips a test of a family that the installed transformers lacks, or computes in another way."""
    since = engine_families.FAMILIES[model_type_of(family)].since if family in NATIVE else "0"
    if model_type_of(family) not in transformers.CONFIG_MAPPING or Version(transformers.__version__) < Version(since):
        pytest.skip("needs a newer transformers")


def build(family, seed=0, **changes):
    settings = json.loads(json.dumps(FAMILIES[family] | changes))
    model = tiny_model(settings.pop("model_type", family), seed, **settings)
    for name, tensor in model.state_dict().items():
        if name.endswith(("layer_scalar", "router.scale", "per_expert_scale")):
            tensor.uniform_(0.5, 1.5)
        elif name.endswith("A_log"):  # or a recurrent state would forget within a few tokens
            tensor.normal_(-3, 1)
        elif name.endswith("sinks"):
            tensor.normal_(1, 1)
    return model


def true_routes(model, sample):
    chosen = []
    # What a router returns differs between versions of transformers, but the experts always get the chosen ids.
    experts = [module for name, module in model.named_modules() if name.endswith(".experts")]
    hooks = [module.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[1])) for module in experts]
    with torch.no_grad():
        model(torch.tensor([sample.prompt_ids + sample.token_ids[:-1]]))
    for hook in hooks:
        hook.remove()
    return torch.stack(chosen, dim=1).sort().values.numpy()


ROPE = {"rope_theta": 1000.0, "factor": 4.0}

ORIGINAL = {"original_max_position_embeddings": 32}

LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | ORIGINAL | ROPE

WINDOWED = {"use_sliding_window": True, "sliding_window": 37, "max_window_layers": 1}

DENSE = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False, "rope_parameters": LLAMA3},
    "mistral": {"sliding_window": 20, "num_key_value_heads": 1, "rope_parameters": {"rope_type": "linear"} | ROPE}
    | {"max_position_embeddings": 32},
    "qwen2": WINDOWED | {"rope_parameters": {"rope_type": "yarn"} | ORIGINAL | ROPE, "max_position_embeddings": 128},
    "qwen3": {"head_dim": 40, "num_key_value_heads": 4, "rope_parameters": {"rope_type": "dynamic"} | ROPE},
}
