"""Tiny models that run through transformers' code on a cache of their own for each sample."""

import json

import pytest
import torch
import transformers
from packaging.version import Version
from transformers import CONFIG_MAPPING

from support import tiny_model
from support.families import EXPERTS, LATENT, true_routes

MAMBA2 = {"mamba_n_heads": 6, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}

# With few index heads, many scores are exactly 0, and `topk` breaks such ties by the length of the sequence.
INDEXER = {"index_n_heads": 32, "index_head_dim": 16, "index_topk": 12, "q_lora_rank": 16}

FEW_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 20}

MODELS = {
    "nemotron_h": FEW_EXPERTS
    | {"num_hidden_layers": 4, "head_dim": 12, "moe_shared_expert_intermediate_size": 30, "tie_word_embeddings": False}
    | {"ssm_state_size": 8, "mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 2, "chunk_size": 40}
    | {"time_step_limit": [0.5, 1.0]},  # which transformers' own decoding leaves out
    "jamba": {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "mamba_dt_rank": 4},
    "falcon_h1": MAMBA2 | {"mamba_d_ssm": 96},
    "granitemoehybrid": MAMBA2
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 4, "shared_intermediate_size": 24},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {"state_size": 8, "intermediate_size": 96},
    "llama4_text": {"num_local_experts": 3, "intermediate_size_mlp": 40, "head_dim": 12, "no_rope_layers": [1, 0]}
    | {"attention_chunk_size": 20, "floor_scale": 32},
    "qwen4_exp_text": EXPERTS
    | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16, "shared_expert_intermediate_size": 24}
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
    | {"hc_lowrank": 8, "ple_layer_ids": [1], "ple_embed_dim": 48, "ngram_vocab_size_base": 50, "split_ngram_parts": 2}
    | {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 24}
    | {"indexer_compress_ratio": 4},
    "glm_moe_dsa": LATENT | INDEXER | FEW_EXPERTS | {"first_k_dense_replace": 1},
    "deepseek_v4": INDEXER
    | FEW_EXPERTS
    | {"head_dim": 16, "num_key_value_heads": 1, "sliding_window": 20, "o_groups": 2, "o_lora_rank": 16}
    | {"layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"]}
    | {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16}}
    | {"mlp_layer_types": ["hash_moe", "moe"], "partial_rotary_factor": 0.5},
    "bloom": {},
}
# In transformers 5.5, GLM-5's default attention is not causal, and the other two have caches that need a slower way.
HAVE_FAULTS = ("glm_moe_dsa", "jamba", "nemotron_h") if Version(transformers.__version__) < Version("5.17") else ()


def build(family, seed=0, **changes):
    if family not in CONFIG_MAPPING or family in HAVE_FAULTS:
        pytest.skip("needs a newer transformers")
    model = tiny_model(family, seed, **json.loads(json.dumps(MODELS.get(family, {}) | changes)))
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):  # or a recurrent state would forget within a few tokens
            tensor.normal_(-3, 1)
        elif name.endswith("tid2eid"):  # each token's experts
            tensor.copy_(torch.rand(len(tensor), model.config.n_routed_experts).argsort()[:, : tensor.shape[1]])
    return model


def chosen_experts(model, sample):
    if model.config.model_type != "llama4_text":
        return true_routes(model, sample)
    scores = []  # Llama 4 runs every expert on every token, and scores those that were not chosen 0
    routers = [module for name, module in model.named_modules() if name.endswith(".router")]
    hooks = [router.register_forward_hook(lambda _, __, output: scores.append(output[0])) for router in routers]
    with torch.no_grad():
        model(torch.tensor([sample.prompt_ids + sample.token_ids[:-1]]))
    for hook in hooks:
        hook.remove()
    return torch.stack(scores, dim=1).topk(model.config.num_experts_per_tok).indices.sort().values.numpy()
