"""The files of `rollout generate`. Samples are written in order, and each line starts with all that it came from."""

import fcntl
import json
import os
from collections import Counter
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import msgspec

from rollout.protocol.errors import InvalidRequest
from rollout.protocol.results import Sample

_RESULTS = ("text", "finish_reason", "error", "seed", "prompt_ids", "token_ids", "logprobs")
_ON_REQUEST = ("top_logprobs", "prompt_logprobs")


class Entry(NamedTuple):
    number: int  # among the prompts, from 0
    place: str
    fields: dict[str, Any]
    prompt: Any


def _parsed(line: str, key: str | None) -> tuple[dict[str, Any], Any]:
    line.encode()  # bytes that could not be decoded fail here
    value, names = json.loads(line), [key] if key else ["prompt", "messages"]
    fields = value if isinstance(value, dict) else {names[0]: value}
    found = [fields[name] for name in names if fields.get(name) is not None]
    if len(found) != 1:
        raise ValueError(f"it needs one field named {' or '.join(names)}, and has {list(fields)}. See --prompt-key")
    if not found[0] or not isinstance(found[0], str | list):
        raise ValueError(f"the prompt must be a string, token ids or chat messages, not {found[0]!r:.80}")
    return fields, found[0]


def read_prompts(path: str, key: str | None) -> Iterator[Entry]:
    with open(path, "rb") as raw:
        encoding = json.detect_encoding(raw.read(4))
    with open(path, encoding=encoding, errors="surrogateescape") as file:
        lines = ((place, line) for place, raw in enumerate(file, 1) if (line := raw.lstrip("\ufeff").strip()))
        for number, (place, line) in enumerate(lines):
            try:
                yield Entry(number, f"{path}, line {place}", *_parsed(line, key))
            except (ValueError, RecursionError) as error:
                cause = f"not valid {encoding}" if isinstance(error, UnicodeError) else error
                cause = f"not JSON at column {error.colno}" if isinstance(error, json.JSONDecodeError) else cause
                raise InvalidRequest(f"{path}, line {place}: {cause}") from None


class Output:
    """Nothing in the file is ever changed, but for a last line of this same run that was cut short."""

    def __init__(self, file: BinaryIO) -> None:
        self.settings: dict[str, Any] = {}
        self.endings, self._file = Counter[str](), file  # the finish reasons that it has
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InvalidRequest(f"Another run is writing {file.name}") from None
        if not b'{"prompt_index":0,'.startswith(os.pread(file.fileno(), 18, 0)):
            raise self._refusal("was not written by rollout generate")

    def earlier_settings(self) -> dict[str, Any]:
        self._file.seek(0)
        settings = _fields_of(self._file.readline()).get("settings")
        return settings if isinstance(settings, dict) else {}

    def line(self, entry: Entry, sibling: int, sample: Sample) -> bytes:
        names = [*_RESULTS, *(name for name in _ON_REQUEST if name in self.settings)]
        results = msgspec.json.encode({name: getattr(sample, name) for name in names})
        return self._start(entry, sibling) + results[1:] + b"\n"

    def write(self, lines: list[bytes], endings: list[str]) -> None:
        self._file.writelines(lines)
        self._file.flush()
        self.endings.update(endings)

    def resume(self, entries: Iterator[Entry], n: int) -> int:
        """Checks each line that is there against the one that this run would write. Returns how many are whole."""
        self._file.seek(0)
        starts = (self._start(entry, sibling) for entry in entries for sibling in range(n))
        for number, line in enumerate(self._file, 1):
            if not (start := next(starts, None)) or not (line.startswith(start) or start.startswith(line)):
                raise self._refusal(self._difference(number, line))
            if not line.endswith(b"\n"):
                self._file.truncate(self._file.tell() - len(line))
            elif ending := _fields_of(line).get("finish_reason"):
                self.endings[ending] += 1
            else:
                raise self._refusal(f"is damaged at line {number}")
        return self.endings.total()

    def _start(self, entry: Entry, sibling: int) -> bytes:
        fields = {"prompt_index": entry.number, "sibling": sibling, "settings": self.settings}
        for name, value in entry.fields.items():
            while name in fields or name in _RESULTS + _ON_REQUEST:
                name = f"input_{name}"
            fields[name] = value
        return (
            json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")[:-1] + b","
        )

    def _difference(self, number: int, line: bytes) -> str:
        if not isinstance(theirs := _fields_of(line).get("settings"), dict):
            return f"has something else at line {number}"
        pairs = {name: (theirs.get(name, "unset"), self.settings.get(name, "unset")) for name in theirs | self.settings}
        changes = [f"{name} was {was} and is {now}" for name, (was, now) in pairs.items() if was != now]
        return f"has other settings: {', '.join(changes)}" if changes else f"has other prompts, from its line {number}"

    def _refusal(self, problem: str) -> InvalidRequest:
        return InvalidRequest(f"{self._file.name} {problem}. It is left as it is: name another output, or remove it")


def _fields_of(line: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(line))
    except (ValueError, TypeError):
        return {}
