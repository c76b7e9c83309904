"""Finds a model's config and tokenizer, on the hub or in a folder."""

from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from tqdm import tqdm

from rollout.engine.text import Text, has_tokenizer
from rollout.protocol.errors import StartupError
from rollout.protocol.options import EngineOptions

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py"]


class _Quiet(tqdm):
    def __init__(self, *arguments: Any, **settings: Any) -> None:
        settings.pop("name", None)
        super().__init__(*arguments, **settings | {"disable": True})


def folder_of(name: str) -> Path:
    """For a hub id, a folder with everything but the weights, which the ranks fetch if the model fits."""
    if Path(name).is_dir():
        return Path(name).absolute()
    try:
        return Path(snapshot_download(name, allow_patterns=_SMALL_FILES, ignore_patterns=["*/*"], tqdm_class=_Quiet))
    except Exception as error:
        cause = str(error).splitlines()[0]
        raise StartupError(f"{name!r} is neither a folder nor a model that the hub can provide: {cause}") from error


def model_folder(options: EngineOptions) -> Path:
    folder = folder_of(options.model)
    if not (folder / "config.json").is_file():
        raise StartupError(f"{options.model} has no config.json")
    return folder


def load_text(options: EngineOptions, folder: Path) -> Text | None:
    folder = folder_of(options.tokenizer) if options.tokenizer else folder
    if not has_tokenizer(folder):
        if options.tokenizer:
            raise StartupError(f"{options.tokenizer} has no tokenizer files")
        return None
    try:
        return Text(folder, options.trust_remote_code)
    except Exception as error:
        raise StartupError(f"The tokenizer in {folder} cannot be loaded: {error}") from error
