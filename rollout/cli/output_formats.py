"""Opens the output of `rollout generate` in the format that its name asks for.

Only JSON Lines can be resumed after a cut at any byte. For the other formats, a run writes such lines to a file beside
the output, and converts them at its end.
"""

import contextlib
import gzip
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from rollout.cli.parquet_samples import parquet_lines, write_parquet
from rollout.cli.prompt_files import DAMAGE_ERRORS, PromptFile, is_parquet, open_unzipped
from rollout.cli.sample_files import Output, refusal
from rollout.protocol.errors import InvalidRequest

_CONVERTED = (".parquet", ".json", ".gz")
_UNSUPPORTED = (".csv", ".tsv", ".xlsx", ".arrow", ".feather", ".zip", ".zst", ".bz2", ".xz", ".parquet.gz")
_GZIP_LEVEL = 6


@contextlib.contextmanager
def open_output(path: str, prompts: PromptFile) -> Iterator[Output]:
    """Yields the lines of a run, with those that are there already. If the run ends well, `path` has them all."""
    name = path.lower()
    if name.endswith(_UNSUPPORTED) and not os.path.exists(path):
        raise InvalidRequest(f"{path} names a format that cannot be written. Use .jsonl, .jsonl.gz, .json or .parquet")
    if not name.endswith(_CONVERTED):
        with open(path, "a+b") as file:
            yield Output(file, path)
        return
    partial = f"{path}.partial"
    with open(partial, "a+b") as file:
        was_interrupted = file.tell() > 0
        output = Output(file, partial if was_interrupted else path)
        try:
            if os.path.exists(path):
                output.restore(stored_lines(path, prompts), path)
            yield output
            _convert(output, path, prompts)
        except BaseException:
            if not was_interrupted and not output.has_new_lines:
                os.unlink(partial)
            raise
        os.unlink(partial)


def stored_lines(path: str, prompts: PromptFile) -> Iterator[bytes]:
    """Reads an earlier output back as the lines that it was converted from."""
    try:
        if is_parquet(path):
            yield from parquet_lines(path, prompts)
            return
        with open_unzipped(path) as file:
            if file.readline() != b"[\n":
                file.seek(0)
                yield from file
                return
            for line in file:
                if line != b"]\n":
                    yield line.removesuffix(b"\n").removesuffix(b",") + b"\n"
    except DAMAGE_ERRORS as error:
        raise refusal(path, f"cannot be read: {error}") from None


def _convert(output: Output, path: str, prompts: PromptFile) -> None:
    """Replaces `path` in one step, once the new file is wholly on disk."""
    name = path.lower()
    target = os.path.realpath(path)
    temporary = Path(f"{target}.converting")
    try:
        with temporary.open("wb") as file:
            if name.endswith(".parquet"):
                write_parquet(output, prompts, file)
            else:
                _write_json(output.lines(), name, file)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def _write_json(lines: Iterable[bytes], name: str, file: BinaryIO) -> None:
    if name.removesuffix(".gz").endswith(".json"):
        lines = _as_array(lines)
    if name.endswith(".gz"):
        # Without a name and a time in the header, equal samples give equal bytes.
        with gzip.GzipFile("", "wb", _GZIP_LEVEL, file, mtime=0) as zipped:
            zipped.writelines(lines)
    else:
        file.writelines(lines)


def _as_array(lines: Iterable[bytes]) -> Iterator[bytes]:
    separator = b"[\n"
    for line in lines:
        yield separator + line.removesuffix(b"\n")
        separator = b",\n"
    yield b"\n]\n"
