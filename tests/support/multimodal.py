"""A tiny multimodal model, whose checkpoints have other names than it has in memory."""

import torch
from transformers import CLIPVisionConfig, LlavaConfig, LlavaForConditionalGeneration

from support import VOCAB, tiny_model


def tiny_llava(seed=0, **text_settings):
    """Its language model and its head are those of `tiny_model(seed=seed, **text_settings)`."""
    text = tiny_model(seed=seed, **text_settings)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlavaConfig(
        text_config=text.config,
        vision_config=CLIPVisionConfig(**sizes, image_size=8, patch_size=4),
        image_token_index=VOCAB - 1,
        tie_word_embeddings=text.config.tie_word_embeddings,
    )
    model = LlavaForConditionalGeneration(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.model.vision_tower.register_buffer("batches_seen", torch.tensor(3))  # as a batch norm has
    return model.eval()
