"""Builds a transformers model without values, and tells a multimodal model's language model from its towers.

A tower is whatever a multimodal model has beside its language model and its LM head: the encoders of images and sound,
and their projectors. Importing this module imports transformers' modelling code, which takes seconds.
"""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.core_model_loading import revert_weight_conversion

from rollout.sync.checkpoint.multimodal import is_multimodal

# Their forward pass runs a projector on text too, though it uses the result only for the tokens of images and sound.
_BUILT_FROM_TEXT_CONFIG = {"gemma3n"}
_MAX_BUFFER_VALUES = 1 << 27


class _LargeTensorsOnMeta(TorchFunctionMode):
    """Gives no memory to a new tensor that can only be a weight. Llama 4 fills gigabytes with zeros in each layer."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if function in (torch.empty, torch.zeros, torch.ones, torch.randn):
            without_values = function(*arguments, **keywords | {"device": "meta"})
            if without_values.numel() > _MAX_BUFFER_VALUES:
                return without_values
        return function(*arguments, **keywords)


def has_language_model(config: Any) -> bool:
    """Says whether transformers has a class that generates text for this config."""
    return type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def build_whole_model(config: Any) -> Any:
    """Builds the model whose tensors a checkpoint with this config holds."""
    if is_multimodal(config) and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return _build(AutoModelForImageTextToText, config)
    return _build(_text_generator(config), config)


def build_language_model(config: Any, **settings: Any) -> Any:
    """Builds the model that generates from text, with None in place of each tower. `settings` go to `from_config`."""
    if config.model_type in _BUILT_FROM_TEXT_CONFIG:
        config = config.get_text_config()
    model = _build(_text_generator(config), config, **settings)
    if is_multimodal(model.config):
        for path in tower_paths(model):
            parent, _, name = path.rpartition(".")
            setattr(model.get_submodule(parent), name, None)
    return model


def decoder_of(model: Any) -> Any:
    """Returns the module that has the language model's embedding and layers."""
    decoder = model.get_decoder()
    is_innermost = decoder is model or not hasattr(decoder, "get_decoder")
    return decoder if is_innermost else decoder_of(decoder)


def head_of(model: Any) -> Any:
    """Returns the LM head, if there is one. A multimodal model may leave it to its language model to name it."""
    heads = (module.get_output_embeddings() for module in model.modules() if hasattr(module, "get_output_embeddings"))
    return next((head for head in heads if head is not None), None)


def tower_paths(model: Any) -> list[str]:
    """Lists the outermost modules and parameters that are no part of the language model or its head."""
    language_modules = [decoder_of(model), head_of(model)]
    return list(_paths_beside(model, language_modules, prefix=""))


def names_on_disk(model: Any, names: list[str]) -> list[str]:
    """Returns the names under which `save_pretrained` writes these tensors, in no order."""
    state_dict = model.state_dict()
    return list(revert_weight_conversion(model, {name: state_dict[name].to("meta") for name in names}))


def _paths_beside(module: nn.Module, kept: list[nn.Module], prefix: str) -> Iterator[str]:
    if module in kept:
        return
    for name, _ in module.named_parameters(recurse=False):
        yield prefix + name
    for name, child in module.named_children():
        if any(inner in kept for inner in child.modules()):
            yield from _paths_beside(child, kept, f"{prefix}{name}.")
        elif child.state_dict():  # one without tensors may act on the logits
            yield prefix + name


def _text_generator(config: Any) -> Any:
    has_own_code = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if has_own_code or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForCausalLM
    return AutoModelForImageTextToText


def _build(auto_class: Any, config: Any, **settings: Any) -> Any:
    """Builds a model with its parameters on the meta device. Buffers, which may come from the config, are real."""

    def to_meta(module: nn.Module, name: str, value: nn.Parameter) -> Any:
        return value if value.is_meta else nn.Parameter(value.to("meta"), requires_grad=False)

    # Another dtype would be torch's default meanwhile, also on the thread that runs the model.
    settings = {"dtype": torch.float32, "trust_remote_code": False} | settings
    with nn.modules.module.register_module_parameter_registration_hook(to_meta), _LargeTensorsOnMeta():
        return auto_class.from_config(copy.deepcopy(config), **settings).eval()
