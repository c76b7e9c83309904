"""A PEFT folder that is read without its base, since the engine has that."""

from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from rollout.protocol.errors import SyncError
from rollout.protocol.sync_commands import Schema
from rollout.sync.checkpoint.checkpoint import ComputedTensor, Part
from rollout.sync.checkpoint.folders import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json
from rollout.sync.checkpoint.saved_files import FileWatch, weight_files
from rollout.sync.checkpoint.served_model import ServedModel
from rollout.sync.checkpoint.stored_tensors import stored_in
from rollout.sync.sources.adapter import Adapter
from rollout.sync.sources.parts import in_parts, lora_ranks_of, stays_unmerged
from rollout.sync.sources.peft_updates import Merged
from rollout.weights.lora import accepted_lora_ranks, with_adapter
from rollout.weights.validator import check_names


class LoneAdapter:
    """The adapter in a folder, with the methods of a `Checkpoint`."""

    def __init__(self, folder: Path, model: ServedModel) -> None:
        self.watch = FileWatch()
        self.watch.add([folder / ADAPTER_CONFIG, folder / ADAPTER_WEIGHTS])
        self.warnings: list[str] = []
        config = read_json(folder / ADAPTER_CONFIG)
        tensors = {stored.name: stored.load() for stored in stored_in(folder / ADAPTER_WEIGHTS)}
        pairs = Adapter(tensors, config).pairs()
        self.adapter_pairs = [(own, source) for name, source in pairs if (own := model.own_name(name))]

    def parts(self, schema: Schema, model: ServedModel) -> list[Part]:
        """Returns the factors, or raises if they do not fit the schema."""
        parts: list[Part] = [
            ComputedTensor(name, tuple(values.shape), "float32", partial(_rows, values))
            for name, values in in_parts(self.adapter_pairs, schema)
        ]
        check_names(schema, ((part.name, part.shape) for part in parts), complete=False)
        return parts


def lone_lora_ranks(folder: Path, model: ServedModel, schema: Schema) -> dict[str, int]:
    """Returns the LoRA ranks of a folder that has nothing but factors which stay unmerged, and otherwise {}."""
    try:
        if not (folder / ADAPTER_WEIGHTS).is_file() or weight_files(folder):
            return {}
        pairs = LoneAdapter(folder, model).adapter_pairs
    except (OSError, SyncError):  # it is then read as a checkpoint, which raises within the sync
        return {}
    lora_ranks = lora_ranks_of(pairs)
    schema = with_adapter(schema, accepted_lora_ranks(schema, lora_ranks))
    needs_no_base = all(
        isinstance(source, Merged) and source.is_bare and stays_unmerged(name, source, schema) for name, source in pairs
    )
    return lora_ranks if needs_no_base else {}


def _rows(values: Any, rows: range) -> Tensor:
    part: Tensor = values[rows.start : rows.stop]
    return part.float()
