"""The multimodal models that compute on text just what their language model does.

Others may not: PaliGemma's prompt attends both ways, for one. Transformers' code runs those.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Wrapper(NamedTuple):
    """A multimodal model around a language model."""

    since: str = "5.5"  # the first version of transformers that has it
    requires: Mapping[str, Any] = {}  # of the text config, for settings that only the text class applies


WRAPPERS = {
    "gemma3": Wrapper(requires={"final_logit_softcapping": None}),
    "gemma4": Wrapper(),
    "gemma4_unified": Wrapper(since="5.10"),
    "glm4v_moe": Wrapper(),
    "internvl": Wrapper(),
    "kimi_k25": Wrapper(since="5.13"),
    "llava": Wrapper(),
    "mistral3": Wrapper(),
    "qwen2_vl": Wrapper(),
    "qwen2_5_vl": Wrapper(),
    "qwen3_vl": Wrapper(),
    "qwen3_vl_moe": Wrapper(),
    "qwen3_5": Wrapper(),
    "qwen3_5_moe": Wrapper(),
}
