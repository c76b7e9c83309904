"""The multimodal models that compute on text just what their language model does.

Others may not: PaliGemma's prompt attends both ways, for one. Transformers' code runs those.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from rollout.kernels.specs import Placeholders
from rollout.models.families.common import Fields, require


class Wrapper(NamedTuple):
    """A multimodal model around a language model."""

    read: Callable[[Any], Fields] = lambda config: {}  # what `Family.read` is, for the whole config
    since: str = "5.5"  # the first version of transformers that has it


def _gemma3(config: Any) -> Fields:
    require(config.text_config, final_logit_softcapping=None)  # only the text class applies it
    return {}


def _gemma4(config: Any) -> Fields:
    ids = (config.image_token_id, config.video_token_id, config.audio_token_id, config.text_config.pad_token_id)
    return {"placeholders": Placeholders(*(-1 if token is None else token for token in ids))}


def _kimi_k25(config: Any) -> Fields:
    return {"placeholders": Placeholders(config.image_token_id, config.video_token_id, token=0)}


WRAPPERS = {
    "deepseek_vl": Wrapper(),
    "gemma3": Wrapper(_gemma3),
    "gemma4": Wrapper(_gemma4),
    "gemma4_unified": Wrapper(_gemma4, since="5.10"),
    "glm4v_moe": Wrapper(),
    "got_ocr2": Wrapper(),
    "idefics2": Wrapper(),
    "idefics3": Wrapper(),
    "internvl": Wrapper(),
    "janus": Wrapper(),
    "kimi_k25": Wrapper(_kimi_k25, since="5.13"),
    "lighton_ocr": Wrapper(),
    "llava": Wrapper(),
    "llava_next": Wrapper(),
    "llava_next_video": Wrapper(),
    "llava_onevision": Wrapper(),
    "mistral3": Wrapper(),
    "ovis2": Wrapper(),
    "qwen2_5_vl": Wrapper(),
    "qwen2_vl": Wrapper(),
    "qwen3_5": Wrapper(),
    "qwen3_5_moe": Wrapper(),
    "qwen3_vl": Wrapper(),
    "qwen3_vl_moe": Wrapper(),
    "smolvlm": Wrapper(),
    "video_llama_3": Wrapper(),
    "video_llava": Wrapper(),
    "vipllava": Wrapper(),
}
