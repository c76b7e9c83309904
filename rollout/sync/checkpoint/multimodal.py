"""What the engine knows of a multimodal model, of which it serves only the language model."""

from typing import Any, NamedTuple


class OtherNames(NamedTuple):
    """The names that a multimodal model, or its language model alone, has beside the engine's."""

    prefixes: dict[str, str]  # how such names start, and how the engine's start in their place
    towers: list[str]  # patterns of the names that generation from text does not need


def is_multimodal(config: Any) -> bool:
    """Says whether a config keeps that of a language model inside it."""
    return not config.is_encoder_decoder and config.get_text_config(decoder=True) is not config
