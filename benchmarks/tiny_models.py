"""Builds a tiny random model of any type in transformers, from that type's default config.

Sizes shrink by the names of their fields. The layers that are kept have every kind that the default config has, and
windows, chunks and top-k budgets become small enough for a short prompt to pass them.
"""

import copy
import dataclasses
import re

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

CLASS_NAMES = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
VOCAB_SIZE = 256
FIRST_PLAIN_TOKEN = 8
SPECIAL_TOKENS = [3, 4, 5, 6, 7]  # in place of larger ids, such as those that stand for an image
MAX_PARAMETERS = 30_000_000
HIDDEN = 64
HEADS = 4
HEAD_DIM = 16
EXPERTS = 8
WINDOW = 20
POSITIONS = 1024

# The first pattern that matches a field's whole name gives its value, if the default is a positive number.
SIZES = {
    r"(unpadded_|output_|audio_)?vocab_size(_per_layer_input)?": VOCAB_SIZE,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len|context_length|max_target_positions": POSITIONS,
    r"model_max_length": POSITIONS,
    r"original_max_position_embeddings|floor_scale|log_scaling_n_floor": 32,
    r"hidden_size|d_model|n_embd|emb_dim|embed(ding)?_dim|word_embed_proj_dim|lru_width|ple_embed_dim": HIDDEN,
    r"(out|text|projector|projection|backbone)_hidden_size|projection_dim|(vision_)?output_dim": HIDDEN,
    r"hidden_size_global|adapter_(in_dim|out_dim|input_size)|codebook_dim": HIDDEN,
    r"(linear|index|indexer)_\w*head_dim|mamba_head_?dim|mamba_d_head": HEAD_DIM,
    r"qk_rope_head_dim|rotary_dim": HEAD_DIM // 2,
    r"(swa_|v_|qk_nope_)?head_dim|d_head|dim_head|kv_channels|attention_head_size": HEAD_DIM,
    r"base_channels": 32,
    r"codebook_size": 16,
    r"ngram_vocab_size_base": 50,
    r"split_ngram_parts": 2,
    r"(swa_)?num_key_value_heads|num_global_key_value_heads|linear_num_key_heads|kv_n_heads": HEADS // 2,
    r"mamba_n(um)?_heads": 2 * HIDDEN // HEAD_DIM,
    r"index(er)?_n_heads": 32,  # with few, many keys would score exactly 0, and top-k would choose among them at will
    r"(\w+_)?attention_heads|(\w+_)?n(um)?_heads|n_head|linear_num_value_heads": HEADS,
    r"(moe|shared\w*)_intermediate_size|moe_hidden_size|share_expert_dim|expert_ffn_hidden_size|router_hidden_size": 24,
    r"\w*intermediate_size\w*|\w*ffn_dim|ffn_hidden_size|dff|d_inner|dim_ff|feed_forward_size|mlp_dim": 48,
    r"\w+_rank|hc_lowrank|hidden_size_per_layer_input|(input_|output_)?embedding_size|\w+_embed_dim": 16,
    r"(moe_)?num_experts|n_routed_experts|num_local_experts": EXPERTS,
    r"num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts|zero_expert_num": 2,
    r"n_group|num_expert_group|n_groups|o_groups": 2,
    r"topk_group": 1,
    r"sliding_window(_size)?|(attention_|keep_)?window_size|local_attention\w*|attention_chunk_size|rel_extent": WINDOW,
    r"index_topk|indexer_budget": 24,
    r"(mamba_)?chunk_size|(ssm_)?state_size|mamba_d_state": 16,
    r"first_k_dense_replace|num_dense_layers|max_window_layers": 1,
}
DEPTHS = r"num_hidden_layers|n_layers?|num_layers|(num_)?(en|de)coder_layers|num_blocks|depth|num_global_layers"

FULL, SLIDING, LINEAR, INDEXED = (f"{kind}_attention" for kind in ("full", "sliding", "linear", "indexed"))
ROPE = {"rope_type": "default", "rope_theta": 1e4}


def _layers(*kinds, field="layer_types"):
    return {"num_hidden_layers": len(kinds), field: list(kinds)}


# By a pattern of `model_type`: the fields that the rules get wrong, and those that turn on what is off by default.
EXCEPTIONS = {
    r"qwen[23](_moe)?|smollm3": {"use_sliding_window": True, "sliding_window": WINDOW},
    r"qwen2(_moe)?|qwen3": _layers(FULL, SLIDING),
    r"qwen4_exp_text": {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": HEAD_DIM}
    | {"indexer_budget": 24, "indexer_compress_ratio": 4, "ple_layer_ids": [2], "eos_token_id": 2},
    r"qwen2_(5_)?vl_text|(qwen2_5_omni|paddleocr_vl|cosmos3_edge|hunyuan_vl)_text": {
        "rope_parameters": ROPE | {"mrope_section": [2, 3, 3]}
    },
    r"glm4v(_moe)?_text|glm_ocr_text": {
        "rope_parameters": ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
    },
    r"gemma(3n|4|4_unified)_text": _layers(SLIDING, FULL, SLIDING, FULL) | {"num_kv_shared_layers": 2},
    r"gemma4(_unified)?_text": {"global_head_dim": 2 * HEAD_DIM, "final_logit_softcapping": 5.0},
    r"gemma3n_text": {"activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0], "intermediate_size": 48},
    r"llama4_text": {"moe_layers": [1]},
    r"mllama_text_model": {"num_hidden_layers": 3, "cross_attention_layers": [1]},
    r"deepseek_v2|dots1": {"n_routed_experts": EXPERTS, "num_experts_per_tok": 2, "n_shared_experts": 1},
    r"deepseek_v4": {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16}},
    r"dots3_note_text": {"head_dim": 24, "swa_head_dim": 32, "swa_qk_nope_head_dim": 16, "swa_v_head_dim": 16}
    | {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2, "swa_q_lora_rank": 16, "swa_kv_lora_rank": 24}
    | {"sliding_window": WINDOW},
    r"longcat_flash": {"head_dim": HEAD_DIM // 2},
    r"minimax": {"block_size": 16},
    r"minimax_m3_vl_text": _layers(FULL, INDEXED) | {"index_n_heads": 2, "index_block_size": 8, "index_topk_blocks": 3},
    r"kolibri1_1": _layers(SLIDING, INDEXED, INDEXED, INDEXED)
    | {"kv_source_layers": [0, 1, 1, 3], "index_layers": [1, 3], "index_num_heads": 2, "index_compression": 4}
    | {"index_pool_size": 48, "index_num_local_tokens": 8, "index_num_sink_tokens": 2},
    r"inkling2(_loop)?_text": {"n_layers_per_attn_res_block": 1},
    r"inkling2_loop_text": {"loop_layer_index_start": 1, "loop_layer_index_end": 2},
    r"mistral_large4_text": _layers(*[INDEXED] * 4)
    | dict.fromkeys(["indexer_types", "kv_source_layers", "mlp_layer_types", "no_rope_layers"]),
    r"dory": _layers(SLIDING, FULL, SLIDING) | {"n_input_layers": 1, "n_output_layers": 1},
    r"bamba": {"attn_layer_indices": [1]},
    r"jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    r"granitemoehybrid": _layers(LINEAR, FULL),
    r"falcon_h1": {"mamba_d_ssm": 2 * HIDDEN, "mamba_d_head": HEAD_DIM},
    r"zamba2?": _layers(LINEAR, "hybrid", LINEAR, "hybrid", field="layers_block_type"),
    r"nemotron_h": {"layers_block_type": [LINEAR, "moe", FULL, "mlp"]},
    r"mamba2": {"num_heads": 2 * HIDDEN // HEAD_DIM},
    r"lfm2(_moe)?": _layers("conv", FULL) | {"full_attn_idxs": None},
    r"recurrent_gemma": {"num_hidden_layers": 3},
    r"xlstm": {"hidden_size": 2 * HIDDEN},
    r"hunyuan_v1_(dense|moe)|hunyuan_vl_text|ministral": {"head_dim": HEAD_DIM},
    r"hunyuan_v1_moe": {"num_experts": EXPERTS, "moe_topk": 2},
    r"nemotron": {"num_key_value_heads": HEADS // 2},
    r"cohere_compass_text": _layers(SLIDING, FULL) | {"rope_parameters": {SLIDING: ROPE, FULL: ROPE}},
    r"gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    r"dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    r"reformer": {"axial_pos_embds_dim": [16, 48], "axial_pos_shape": [32, 32], "attn_layers": ["local", "local"]},
    r"blt": {"encoder_hash_byte_group_vocab": 64},
    r"emu3": {"vocabulary_map": {"<image>": 3, "<|extra_200|>": 4}},
    r"moshi": {"depth_decoder_config": {}},  # a dict gets the sizes that it gets whenever the config is read
    r"xmod": {"default_language": "en_XX"},
    r"deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"], "num_experts_per_tok": 2},
    r"ernie4_5_vl_moe_text": {"moe_intermediate_size": [24, 16]}
    | {"rope_parameters": ROPE | {"mrope_section": [3, 3, 2]}},
    r"hy_v4_vl_text": {"rope_parameters": ROPE | {"mrope_section": [2, 1, 1]}},
    r"glm5_next_text": {"index_kpool": 4},
    r"step3p5": {"sliding_window": WINDOW},
    r"apertus1p5": {"image_token_offset": VOCAB_SIZE - 32, "audio_token_offset": VOCAB_SIZE - 16},
    r"diffusion_gemma_text": {"num_experts": EXPERTS, "top_k_experts": 2, "moe_intermediate_size": 24},
    r"florence_vision": {"embed_dim": [32] * 4, "num_heads": [1] * 4, "num_groups": [1] * 4},
    r"muse_spark_audio": {"hidden_sizes": [16] * 4, "num_hidden_layers": 4, "patch_sizes": [2] * 4, "depths": [1] * 4},
    r"radio": {"video_temporal_patch_size": 2},
    r"chameleon": {"vocabulary_map": {"<image>": 3}},
    r"granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2"},
    r"molmo[23]_adapter": {"vision_feature_layer": [1, 0]},
    r"qwen(2_5_omni|3_omni_moe)_thinker": {"vision_start_token_id": 3},
}


def tiny_config(model_type):
    """Returns a type's default config, shrunk."""
    if model_type == "gemma4_assistant":  # its default config does not pass its own checks
        text_config = tiny_config("gemma4_text")
        text_config.update({"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0})
        text_config.num_kv_shared_layers = text_config.num_hidden_layers
        return CONFIG_MAPPING[model_type](text_config=text_config)
    return _shrunk(CONFIG_MAPPING[model_type]())


def tiny_model(config, seed):
    """Builds the class that a checkpoint of this config holds, with values that leave no term at 0 or at 1."""
    model_class = getattr(transformers, CLASS_NAMES[config.model_type])
    if config.model_type.startswith("musicgen"):  # its causal LM takes only this part
        config = config.decoder

    def build():
        settings = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
        return model_class._from_config(copy.deepcopy(config), **settings)

    with torch.device("meta"):
        sizes = {name: parameter.numel() for name, parameter in build().named_parameters()}
    if sum(sizes.values()) > MAX_PARAMETERS:
        raise ValueError(f"it has {sum(sizes.values())} parameters, the most in {max(sizes, key=sizes.get)}")
    torch.manual_seed(seed)
    model = build().eval()
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name, tensor in model.state_dict().items():
        _randomise(name, tensor, is_buffer=name not in parameters)
    return model


def _randomise(name, tensor, is_buffer):
    if name.endswith("tid2eid"):  # DeepSeek-V4's table of each token's experts
        tensor.copy_(torch.rand(len(tensor), EXPERTS).argsort()[:, : tensor.shape[1]])
    elif not tensor.is_floating_point() or (is_buffer and tensor.dim() > 1):  # such as a causal mask
        return
    elif name.endswith("A_log"):  # a slow decay, so that a recurrent state remembers
        tensor.normal_(-2, 0.5)
    elif tensor.dim() > 1:
        tensor.normal_(0, 0.15)
    else:
        tensor.add_(0.15 * torch.randn_like(tensor))


def _shrunk(default):
    """Makes a config of the same class. A field that the class derives from others is left for it to derive."""
    declared = {field.name: field.default for field in dataclasses.fields(default)}
    fields = {name: _small_value(name, value) for name, value in declared.items() if type(value) is int}
    if "num_key_value_heads" in fields and declared["num_key_value_heads"] == declared.get("num_attention_heads"):
        fields["num_key_value_heads"] = HEADS
    fields |= _fewer_layers(default, declared)
    if "is_decoder" in declared:
        fields["is_decoder"] = True
    for name in default.sub_configs:
        if inner := getattr(default, name, None):
            fields[name] = _shrunk(inner)
    for pattern, exceptions in EXCEPTIONS.items():
        if re.fullmatch(pattern, default.model_type):
            fields |= copy.deepcopy(exceptions)
    return type(default)(**fields)


def _small_value(name, value):
    if re.fullmatch(r"\w+_token_(id|index)", name) and value >= FIRST_PLAIN_TOKEN:
        return SPECIAL_TOKENS[sum(name.encode()) % len(SPECIAL_TOKENS)]
    size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), value)
    return size if size == POSITIONS else min(size, value)


def _fewer_layers(default, declared):
    """Keeps two layers, or more if that takes one of each kind that the lists with an entry for each layer show."""
    depths = [name for name in declared if re.fullmatch(DEPTHS, name) and getattr(default, name, None)]
    if not depths:
        return {}
    values = {name: vars(default).get(name) for name in declared}
    num_layers = getattr(default, depths[0])
    lists = {name: value for name, value in values.items() if isinstance(value, list | tuple)}
    lists = {name: value for name, value in lists.items() if len(value) == num_layers}
    kinds = [tuple(str(value[layer]) for value in lists.values()) for layer in range(num_layers)]
    kept = sorted({0, 1 % num_layers, *map(kinds.index, kinds)})
    shortened = {name: [value[layer] for layer in kept] for name, value in lists.items()}
    return dict.fromkeys(depths, len(kept)) | shortened
