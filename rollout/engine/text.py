"""Text at the edge: prompts to token ids, and token ids to text and stop strings."""

from pathlib import Path
from typing import Any

from rollout.protocol.errors import InvalidRequest

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json")


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in _TOKENIZER_FILES)


class Text:
    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        from transformers import AutoTokenizer

        self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        self._tokenizer.encode("")  # the first call may change its settings, which is not safe beside a decode
        added = self._tokenizer.added_tokens_decoder
        self.special_ids: dict[str, int] = {token.content: id for id, token in added.items() if token.special}

    def encode(self, index: int, prompt: str | list[Any]) -> list[int]:
        try:
            if isinstance(prompt, str):
                return list(self._tokenizer.encode(prompt, verbose=False))
            _check_messages(prompt)
            chat = self._tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
            return list(self._tokenizer.encode(chat, add_special_tokens=False, verbose=False))
        except Exception as error:  # a template is code, and can raise anything
            raise InvalidRequest(f"prompts[{index}] cannot be tokenised: {error}") from error

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))


def _check_messages(messages: list[Any]) -> None:
    """Templates render a misspelt key as nothing."""
    for message in messages:
        if not isinstance(message, dict) or "role" not in message or not {"content", "tool_calls"} & message.keys():
            raise ValueError(f"a chat message needs a 'role' and a 'content', but got {message!r:.80}")


class TextStream:
    """A sample's text as its tokens come. Half a character, or what may become a stop string, is held back."""

    def __init__(self, text: Text, stops: tuple[str, ...]) -> None:
        self.stopped = False
        self._text, self._stops = text, stops
        self._window: list[int] = []  # recent tokens, since a token's text can depend on those before it
        self._context = 0  # how many of them were there when the text last ended on a whole character
        self._taken = 0  # characters of the window's text that are accounted for
        self._held = self._unfinished = ""

    def push(self, token: int) -> str:
        """The text that is now certain. A stop string, and what follows it, is left out."""
        self._window.append(token)
        decoded = self._text.decode(self._window)
        whole = decoded.rstrip("\ufffd")
        new, self._taken = whole[self._taken :], max(self._taken, len(whole))
        self._unfinished = decoded[self._taken :]
        if new and not self._unfinished:
            del self._window[: self._context]
            self._context, self._taken = len(self._window), len(self._text.decode(self._window))

        pending = self._held + new
        if found := [index for stop in self._stops if (index := pending.find(stop)) >= 0]:
            self.stopped, self._held, self._unfinished = True, "", ""
            return pending[: min(found)]
        undecided = (i for i in range(len(pending)) if any(stop.startswith(pending[i:]) for stop in self._stops))
        certain = next(undecided, len(pending))
        self._held = pending[certain:]
        return pending[:certain]

    def flush(self) -> str:
        return self._held + self._unfinished
