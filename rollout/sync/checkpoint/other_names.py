"""Finds the names that a multimodal model has for the tensors of its language model, and those of its towers."""

import re
from collections.abc import Iterable
from typing import Any

from rollout.protocol.errors import StartupError
from rollout.sync.checkpoint import skeleton
from rollout.sync.checkpoint.multimodal import OtherNames


def other_names(config: Any, embedding_name: str, head_name: str) -> OtherNames:
    """Compares the engine's names with the whole model's, in memory and on disk, and with the language model's."""
    try:
        model = skeleton.build_whole_model(config)
    except ImportError as error:
        raise StartupError(f"transformers cannot build the towers of this {config.model_type!r}: {error}") from error
    paths = {module: path for path, module in model.named_modules()}
    decoder = skeleton.decoder_of(model)
    embedding = f"{paths[decoder.get_input_embeddings()]}.weight"
    head = f"{paths[skeleton.head_of(model)]}.weight"
    names = list(model.state_dict())
    towers = tuple(f"{path}." for path in skeleton.tower_paths(model))
    tower_names = [name for name in names if f"{name}.".startswith(towers)]
    language_names = [name for name in names if not f"{name}.".startswith(towers)]

    # The decoder's path in each kind of model is what comes before the embedding's name within the decoder.
    inner_name = embedding.removeprefix(f"{paths[decoder]}.")
    embeddings = [embedding, *skeleton.names_on_disk(model, [embedding]), f"{decoder.base_model_prefix}.{inner_name}"]
    decoder_prefixes = {name.removesuffix(inner_name) for name in embeddings if name.endswith(inner_name)} | {""}
    own_prefix = embedding_name.removesuffix(inner_name)
    children = {name.partition(".")[0] + "." for name in decoder.state_dict()}
    prefixes = {prefix + child: own_prefix + child for prefix in decoder_prefixes for child in children}
    for name in (head, *skeleton.names_on_disk(model, [head]), "lm_head.weight"):
        prefixes[name.removesuffix("weight")] = head_name.removesuffix("weight")

    tower_names += skeleton.names_on_disk(model, tower_names)
    language_names += skeleton.names_on_disk(model, language_names)
    roots = _roots_apart(tower_names, [*language_names, *prefixes, *prefixes.values()])
    # Sorted, because replicas compare their schemas.
    return OtherNames(dict(sorted(prefixes.items())), [rf"^{re.escape(root)}(\.|$)" for root in sorted(roots)])


def _roots_apart(names: Iterable[str], others: Iterable[str]) -> set[str]:
    """Returns the outermost module of each of `names` that holds none of `others`."""
    taken = {path for name in others for path in _paths_to(name)}
    return {root for name in names if (root := next((path for path in _paths_to(name) if path not in taken), None))}


def _paths_to(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[: depth + 1]) for depth in range(len(parts))]
