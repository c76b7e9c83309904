"""A saved model as the tensors of one complete sync: a base's safetensors, and over them a PEFT adapter's."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import CONFIG_MAPPING

from rollout.protocol.errors import SyncError, some_of
from rollout.protocol.sync_commands import Schema
from rollout.sync.checkpoint.folders import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    adapters_below,
    model_folders,
    read_json,
    subfolder_hint,
)
from rollout.sync.checkpoint.multimodal import is_multimodal
from rollout.sync.checkpoint.mxfp4 import with_mxfp4_dequantized
from rollout.sync.checkpoint.saved_files import CONFIG, INDEX, SINGLE_FILE, FileWatch, check_one_save, weight_files
from rollout.sync.checkpoint.served_model import ServedModel
from rollout.sync.checkpoint.stored_names import ModelNames
from rollout.sync.checkpoint.stored_tensors import FileTensor, StoredTensor, as_words, stored_in
from rollout.sync.sources.adapter import Adapter
from rollout.sync.sources.parts import in_parts, stays_unmerged
from rollout.sync.sources.peft_updates import Merged, Source, TrainedTokens
from rollout.weights.fused import parts_of
from rollout.weights.layout import Layout, dtype_name, parse_dtype
from rollout.weights.model_config import check_same_config, config_fields, family_of
from rollout.weights.validator import check_names


class ComputedTensor(NamedTuple):
    """A tensor that is not in a file as it is: a scaled LoRA factor, or a weight with an update merged in."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    load: Callable[[range], Tensor]  # returns those rows


Part = FileTensor | ComputedTensor


class Checkpoint:
    """The files of one save. `watch` tells whether they are still as they were when this was made."""

    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise SyncError(f"{folder} is not a folder")
        self.folders = model_folders(folder)
        self.watch = FileWatch()
        self.warnings: list[str] = []
        self._tensors = self._open_base(self.folders.base)
        self._modules_to_save: list[str] = []
        self.adapter_pairs: list[tuple[str, Source]] = []
        if self.folders.adapter:
            self._open_adapter(self.folders.adapter)
        elif below := adapters_below(folder):
            self.warnings.append(f"The adapter in {folder / below[0]} is not applied. Name that folder to have it")

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of most values. A config often names another."""
        values: Counter[str] = Counter()
        for stored in self._tensors:
            values[stored.dtype] += math.prod(stored.shape)
        return parse_dtype("The checkpoint", values.most_common(1)[0][0])

    def config_changes(self, model: ServedModel) -> dict[str, Any]:
        """Returns the fields of the config that the tensors overrule: a resized vocabulary, or a head of its own."""
        changes: dict[str, Any] = {}
        tieable = [model.embedding_name, model.head_name]
        in_adapter = [source for name, source in self._own_adapter_pairs(model) if name in tieable]
        if in_adapter and in_adapter[0].shape[0] != model.config.get_text_config(decoder=True).vocab_size:
            changes["vocab_size"] = in_adapter[0].shape[0]
        if getattr(model.config, "tie_word_embeddings", False):
            if in_adapter:
                tensors = [source for source in in_adapter if isinstance(source, Tensor)]
                stay_tied = len(tensors) == 2 and torch.equal(*tensors)
            else:
                embedding, head = (self._find_in_base(name, model.other_names.prefixes) for name in tieable)
                stay_tied = not embedding or not head or embedding.equals(head)
            if not stay_tied:
                changes["tie_word_embeddings"] = False
        return changes

    def needs_float32(self, layout: Layout, model: ServedModel) -> bool:
        """Says whether an update that PEFT keeps apart from its weight has to be merged, and would be rounded away."""
        for name, source in self._own_adapter_pairs(model):
            if isinstance(source, Merged):
                stays_apart = source.plain_lora and layout.takes_adapter(name)
                if source.needs_float32 and not stays_apart:
                    return True
        return False

    def parts(self, schema: Schema, model: ServedModel) -> list[Part]:
        """Returns a complete set of the schema's tensors, or raises."""
        config = model.config
        if (file := self.folders.holding(CONFIG) / CONFIG).is_file():
            config = _checked_config(file, model.config)
        stored = self._base_parts(schema, model, config)
        adapter_pairs = self._own_adapter_pairs(model)
        if getattr(config, "tie_word_embeddings", False):
            stored = _with_tied_copy(stored, model)
            adapter_pairs = self._tied_adapter_pairs(model)
        parts = _with_adapter(stored, adapter_pairs, schema)
        for alias, name in schema.aliases.items():  # the same bytes need not be read under both tied names
            if alias in parts and name in parts and parts[alias]._replace(name=name) == parts[name]:
                del parts[alias]
        try:
            check_names(schema, ((part.name, part.shape) for part in parts.values()), complete=True)
        except SyncError as error:
            raise SyncError(". ".join([str(error), *self.warnings])) from None
        return list(parts.values())

    def _open_base(self, folder: Path) -> list[FileTensor]:
        self.watch.add(folder / name for name in (CONFIG, INDEX, SINGLE_FILE))
        files = weight_files(folder)
        if not files:
            raise SyncError(f"{folder} has no safetensors files{subfolder_hint(folder)}")
        self.watch.add(files)
        try:
            check_one_save(folder, files)
        except OSError as error:
            raise SyncError(f"The checkpoint in {folder} cannot be read: {error}") from error
        tensors = [stored for file in files for stored in stored_in(file)]
        if not tensors:
            raise SyncError(f"The safetensors files in {folder} hold no tensors")
        return with_mxfp4_dequantized(tensors)

    def _open_adapter(self, folder: Path) -> None:
        self.watch.add(folder / name for name in (CONFIG, ADAPTER_CONFIG, ADAPTER_WEIGHTS))
        if not (folder / ADAPTER_WEIGHTS).is_file():
            raise SyncError(f"The adapter in {folder} has no {ADAPTER_WEIGHTS}, and other formats are not read")
        config = read_json(folder / ADAPTER_CONFIG)
        tensors = {stored.name: stored.load() for stored in stored_in(folder / ADAPTER_WEIGHTS)}
        if not tensors:
            raise SyncError(f"The adapter in {folder} has no tensors. Were they gathered before it was saved?")
        self._modules_to_save = config.get("modules_to_save") or []
        self.adapter_pairs = Adapter(tensors, config).pairs(self._load_from_base)

    def _own_adapter_pairs(self, model: ServedModel) -> list[tuple[str, Source]]:
        """Returns the adapter under the engine's names, without what it has for a multimodal model's towers."""
        return [(own, source) for name, source in self.adapter_pairs if (own := model.own_name(name))]

    def _find_in_base(self, name: str, prefixes: dict[str, str]) -> StoredTensor | None:
        names = ModelNames([name], prefixes)
        in_files = (stored for stored in self._tensors if isinstance(stored, StoredTensor))
        return next((stored for stored in in_files if names.find(stored.name)), None)

    def _load_from_base(self, name: str) -> Tensor:
        """Reads an embedding or a head. A multimodal model may keep it in another place on disk than in memory."""
        ending = "." + ".".join(name.split(".")[-2:])
        namesakes = [stored for stored in self._tensors if stored.name.endswith(ending)]
        stored = namesakes[0] if len(namesakes) == 1 else self._find_in_base(name, {})
        if not stored:
            raise SyncError(f"The adapter changes {name}, which the base in {self.folders.base} lacks")
        return stored.load()

    def _tied_adapter_pairs(self, model: ServedModel) -> list[tuple[str, Source]]:
        """PEFT gives a tied head the embedding's trained tokens, and saves them only once."""
        sources = dict(self._own_adapter_pairs(model))
        embedding = sources.get(model.embedding_name)
        has_own_head = model.head_name.split(".")[-2] in self._modules_to_save
        if isinstance(embedding, Merged) and isinstance(embedding.updates[0], TrainedTokens) and not has_own_head:
            sources[model.head_name] = embedding
        return list(sources.items())

    def _base_parts(self, schema: Schema, model: ServedModel, config: Any) -> dict[str, FileTensor]:
        """Cuts the base's tensors into the schema's. An unknown one that matters is kept, for `check_names`."""
        names = ModelNames([*schema.shapes, *schema.aliases, *schema.wholes], schema.prefixes)
        parts: list[FileTensor] = []
        skipped: list[str] = []
        for stored in _converted(self._tensors, names, schema, model, config):
            name = names.find(stored.name)
            if name and isinstance(stored, StoredTensor) and stored.dtype == "I64":
                stored = as_words(stored)
            cuts = list(parts_of(schema, name or schema.own_name(stored.name), stored.shape))
            if not name and (not cuts or names.is_skippable(stored.name)):
                skipped.append(stored.name)
                continue
            itemsize = stored.torch_dtype.itemsize
            for part, shape, before in cuts:
                parts.append(stored._replace(name=part, shape=shape, start=stored.start + before * itemsize))
        if skipped:
            self.warnings.append(f"Tensors that generation does not use are skipped: {some_of(skipped)}")
        by_name = {part.name: part for part in parts}
        if repeated := [part.name for part in parts if by_name[part.name] is not part]:
            raise SyncError(f"The checkpoint in {self.folders.base} has these tensors twice: {some_of(repeated)}")
        return by_name


def _converted(
    tensors: Sequence[FileTensor], names: ModelNames, schema: Schema, model: ServedModel, config: Any
) -> Iterable[FileTensor]:
    """Applies transformers' rules for loading a checkpoint with this `config`, where they may be needed.

    A native text model's own table of names nearly always does, and that saves importing transformers' models.
    """

    def is_taken(stored: FileTensor) -> bool:
        name = names.find(stored.name) or ""
        shape = schema.wholes[name].shape if name in schema.wholes else schema.shapes.get(schema.canonical(name))
        return stored.shape == shape

    if model.has_own_code:
        return tensors
    if not is_multimodal(model.config):
        config = model.config  # whose class also loads the language model out of a multimodal checkpoint
        if model.is_native and any(names.find(stored.name) == model.embedding_name for stored in tensors):
            return tensors
    from rollout.sync.checkpoint import conversion, skeleton

    return conversion.Conversion(config).apply(tensors, is_taken) if skeleton.has_language_model(config) else tensors


def _with_adapter(base: dict[str, FileTensor], pairs: list[tuple[str, Source]], schema: Schema) -> dict[str, Part]:
    """Puts saved modules in place of the base's, adds LoRA factors, and merges the updates that cannot stay apart."""
    parts: dict[str, Part] = dict(base)
    at_hand: list[tuple[str, Source]] = []  # all that needs nothing of the base
    for whole, source in pairs:
        if isinstance(source, Merged) and source.is_bare and not stays_unmerged(whole, source, schema):
            for name, shape, start in parts_of(schema, whole, tuple(source.shape)):
                if name not in base or base[name].shape != shape:
                    raise SyncError(f"The adapter changes {whole} of shape {list(source.shape)}, which the base lacks")
                parts[name] = ComputedTensor(name, shape, "float32", partial(_merged_rows, base[name], source, start))
        else:
            at_hand.append((whole, source))
    for name, values in in_parts(at_hand, schema):
        dtype = "float32" if isinstance(values, Merged) else dtype_name(values.dtype)
        parts[name] = ComputedTensor(name, tuple(values.shape), dtype, partial(_rows, values))
    return parts


def _checked_config(file: Path, served: Any) -> Any:
    """Reads a config, without running any code from its folder, and compares it with the engine's.

    Either of the two may be a multimodal model's, and the other that of its language model.
    """
    model_type = read_json(file).get("model_type", served.model_type)
    config_class = type(served)
    if model_type not in (served.model_type, family_of(served)):
        if model_type not in CONFIG_MAPPING:
            check_same_config({"model_type": served.model_type}, {"model_type": model_type}, str(file.parent))
        config_class = CONFIG_MAPPING[model_type]
    try:
        config = config_class.from_json_file(file)
    except Exception as error:  # validators raise errors of their own
        raise SyncError(f"{file} cannot be read: {error}") from error
    check_same_config(config_fields(served), config_fields(config), str(file.parent))
    return config


def _with_tied_copy(tensors: dict[str, FileTensor], model: ServedModel) -> dict[str, FileTensor]:
    """A tied model is saved with only one of its embedding and its head. This adds the other."""
    for name, other in itertools.permutations([model.embedding_name, model.head_name]):
        if name in tensors and other not in tensors:
            return tensors | {other: tensors[name]._replace(name=other)}
    return tensors


def _rows(values: Any, rows: range) -> Tensor:
    part: Tensor = values[rows.start : rows.stop]
    return part


def _merged_rows(base: FileTensor, merged: Merged, start: int, rows: range) -> Tensor:
    """`base` is the part of the merged weight that has `start` values before it."""
    before = start + rows.start * math.prod(base.shape[1:])
    return Merged(base.load(rows), merged.updates, before)[:]
