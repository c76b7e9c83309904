"""The native families, by the `model_type` of their text config. A file holds one family, or a few close kin."""

from rollout.models.families import (
    deepseek,
    gemma,
    glm,
    gpt_oss,
    llama,
    qwen,
    qwen3_5,
)
from rollout.models.families.common import Family

FAMILIES: dict[str, Family] = {
    **llama.FAMILIES,
    **qwen.FAMILIES,
    **qwen3_5.FAMILIES,
    **deepseek.FAMILIES,
    **glm.FAMILIES,
    **gemma.FAMILIES,
    **gpt_oss.FAMILIES,
}
