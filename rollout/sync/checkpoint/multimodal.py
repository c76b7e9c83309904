"""Recognises the config of a multimodal model."""

from typing import Any


def is_multimodal(config: Any) -> bool:
    """Says whether a config keeps that of a language model inside it."""
    return not config.is_encoder_decoder and config.get_text_config(decoder=True) is not config
