"""The fields of a transformers config that change what equal weights compute, and their comparison."""

import functools
import inspect
import json
import re
from typing import Any

from rollout.protocol.errors import SyncError, some_of

_NOT_MATHS = re.compile(
    "|".join(
        [
            # Bookkeeping, and how a forward pass is carried out.
            r"_.*|architectures|auto_map|transformers_version|(torch_)?dtype|return_dict|output_.*|use_cache",
            r"cache_implementation|chunk_size_feed_forward|pretraining_tp|reorder_and_upcast_attn|.*_token_ids?",
            r"use_(mamba_kernels|mambapy|associative_scan|mem_eff_path)",
            # Training, and heads that generation does not run.
            r".*(dropout|pdrop|layerdrop|jitter|loss_coef).*|initializer_.*|init_std",
            r"num_nextn_predict_layers|num_mtp_layers|mtp_.*",
            r"id2label|label2id|problem_type|summary_.*",
            # What the names and shapes of the tensors show.
            r"vocab_size|hidden_size|intermediate_size|head_dim|num_hidden_layers|tie_word_embeddings",
            # What counts only through `rope_parameters`, `sliding_window` or `layer_types`.
            r"(original_)?max_position_embeddings|rope_theta|rope_scaling|use_sliding_window|max_window_layers",
        ]
    )
)
_ROPE_DEFAULTS = {"partial_rotary_factor": 1, "beta_fast": 32, "beta_slow": 1, "truncate": True}
_ROPE_FIELDS = {"rope_type", "rope_theta", "partial_rotary_factor"}
_SIMPLE_ROPE_FIELDS = {
    "default": _ROPE_FIELDS,
    "linear": _ROPE_FIELDS | {"factor"},
    "dynamic": _ROPE_FIELDS | {"factor"},
}


def family_of(config: Any) -> str:
    """Returns the `model_type`. A config class of the model's own counts as the family that it derives from."""
    stock = (kind for kind in type(config).__mro__ if kind.__module__.startswith("transformers."))
    return str(getattr(next(stock), "model_type", "") or config.model_type)


def config_fields(config: Any) -> dict[str, Any]:
    """Returns the fields that change the maths, as JSON values in one spelling.

    A multimodal config has those of its text config. Anything but a transformers config has none, and so differs from
    no other.
    """
    if not any(kind.__module__ == "transformers.configuration_utils" for kind in type(config).__mro__):
        return {}
    config = config.get_text_config(decoder=True)
    values = config.to_dict()
    names = sorted((_maths_names(config.__class__) | {"per_layer_config"}) & values.keys())
    fields: dict[str, Any] = json.loads(json.dumps({name: values[name] for name in names}, default=str))
    fields |= {name: config_fields(getattr(config, name)) for name in names if name in config.sub_configs}
    fields["model_type"] = family_of(config)
    if rope := values.get("rope_parameters"):
        fields["rope_parameters"] = _rope_fields(rope, getattr(config, "max_position_embeddings", None))
    if fields.get("hidden_act") == "swish":
        fields["hidden_act"] = "silu"
    if set(fields.get("layer_types") or ()) == {"full_attention"}:
        fields["sliding_window"] = None
    return fields


def config_differences(served: dict[str, Any], other: dict[str, Any]) -> list[str]:
    """Describes each field in which `other` differs from the engine's. Both come from `config_fields`.

    A field that only one has is passed over, since the two may come from different versions of transformers.
    """
    return [
        f"{name} is {other[name]!r:.200} where the engine has {value!r:.200}"
        for name, value in served.items()
        if other.get(name, value) != value
    ]


def check_same_config(served: dict[str, Any], other: dict[str, Any], source: str) -> None:
    """Refuses weights that would compute something else in the engine. `source` names where they come from."""
    if differences := config_differences(served, other):
        raise SyncError(
            f"{source} has another config than the engine's model: {some_of(differences)}. "
            "Start the engine with the config that these weights are trained under"
        )


@functools.cache
def _maths_names(config_class: type) -> frozenset[str]:
    """Lists the fields that the class declares. Tools add others to config.json, which no model reads."""
    names = {name for kind in config_class.__mro__ for name in inspect.signature(kind.__init__).parameters}  # type: ignore[misc]
    return frozenset(name for name in names if not _NOT_MATHS.fullmatch(name))


def _rope_fields(rope: dict[str, Any], max_positions: int | None) -> dict[str, Any]:
    by_layer_type = {name: value for name, value in rope.items() if isinstance(value, dict)}
    if by_layer_type:
        return {name: _rope_fields(value, max_positions) for name, value in by_layer_type.items()}
    rope_type = rope.get("rope_type", "default")
    used = _SIMPLE_ROPE_FIELDS.get(rope_type, rope.keys() - {"type", "finetuned"})
    fields = {name: rope[name] for name in sorted(used) if rope.get(name) not in (None, _ROPE_DEFAULTS.get(name))}
    fields = json.loads(json.dumps(fields))
    if rope_type == "dynamic" or (rope_type in ("yarn", "longrope") and "factor" not in fields):
        fields["max_position_embeddings"] = max_positions  # the scaling is worked out from it
    return fields
