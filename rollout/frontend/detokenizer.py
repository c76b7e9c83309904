"""Turns a sample's tokens into the text that follows its prompt, and finds stop strings in it."""

import bisect
import itertools
from collections.abc import Sequence

from rollout.frontend.stop_strings import Match, StopMatcher
from rollout.frontend.vocabulary import REPLACEMENT, Vocabulary
from rollout.protocol.sampling_params import SamplingParams

_CHARACTER_BYTES = 4  # at most, in UTF-8
_MAX_WINDOW = 32  # tokens that are decoded together while their text may still change


class IncrementalDecoder:
    """Decodes tokens as they come. `settled` and then `unsettled` are what the tokenizer gives for them all at once.

    Only a short window of tokens is ever decoded again, so the time is linear in the tokens.
    """

    def __init__(self, vocabulary: Vocabulary, last_prompt_tokens: list[int]) -> None:
        self.settled = ""  # the caller may take text from its start
        self.unsettled = ""  # half a character, or a run of bytes that the next one may spoil
        self._vocabulary = vocabulary
        self._start_window(vocabulary.context(last_prompt_tokens))

    @property
    def takes_pieces(self) -> bool:
        """Whether the text ends with a whole character, so that tokens' pieces can be appended to `settled`."""
        return self._window == self._vocabulary.letter and not self.unsettled

    def _start_window(self, context: list[int]) -> None:
        self._window = list(context)
        self._context_text = self._vocabulary.decode(context)

    def add(self, tokens: list[int]) -> None:
        """Adds tokens, with the same outcome however they are divided among calls."""
        settling = len(tokens)  # those up to the last whole token can be decoded together
        while settling and not self._vocabulary.is_whole(tokens[settling - 1]):
            settling -= 1
        if settling:
            self._advance(tokens[:settling])
        for token in tokens[settling:]:
            self._advance([token])

    def finish(self, tokens: list[int]) -> None:
        """Adds the last tokens, and settles all the text."""
        self.settled += self._text_with(tokens) if tokens else self.unsettled
        self.unsettled = ""

    def _text_with(self, tokens: list[int]) -> str:
        self._window += tokens
        decoded = self._vocabulary.decode(self._window)
        # The context's own text changes if the new tokens complete its last character.
        start = len(self._context_text)
        while not decoded.startswith(self._context_text[:start]):
            start -= 1
        return decoded[start:]

    def _advance(self, tokens: list[int]) -> None:
        text = self._text_with(tokens)
        is_unfinished = text.endswith(REPLACEMENT) or not text
        if (is_unfinished or tokens[-1] in self._vocabulary.bytes) and len(self._window) <= _MAX_WINDOW:
            self.unsettled = text
            return
        self._start_window(self._vocabulary.context(self._window[-_CHARACTER_BYTES:]))
        self.unsettled = REPLACEMENT if text.endswith(REPLACEMENT) else ""
        self._context_text = self._context_text.removesuffix(self.unsettled)
        self.settled += text.removesuffix(self.unsettled)


class Detokenizer:
    """Owns one sample's text, in the frontend. What may become a stop string is held back, as is half a character.

    The tokens of `hidden_ids` are left out of the text, but stop strings see them.
    """

    def __init__(
        self, vocabulary: Vocabulary, prompt_ids: Sequence[int], params: SamplingParams, hidden_ids: set[int]
    ) -> None:
        self._vocabulary = vocabulary
        self._hidden_ids = hidden_ids
        self._include_stop = params.include_stop_str_in_output
        shown_backwards = filter(self._is_shown, reversed(prompt_ids))
        last_tokens = list(itertools.islice(shown_backwards, _CHARACTER_BYTES))[::-1]
        self._decoder = IncrementalDecoder(vocabulary, last_tokens)
        self._matcher = StopMatcher(params.stop) if params.stop else None
        self._match: Match | None = None
        self._tokens_before_stops = params.min_tokens  # how many more must come before a stop string counts
        self._taken = 0  # characters that `take` has returned

    @property
    def stop(self) -> str | None:
        """The stop string that has ended the text, if one has."""
        return self._match.stop if self._match else None

    def resume(self, tokens: list[int]) -> str:
        """Adds the tokens that the sample drew in an earlier call, which end nothing. Returns their decided text."""
        self._tokens_before_stops -= min(len(tokens), self._tokens_before_stops)
        if not self._matcher:
            self._decoder.add(self._shown(tokens))
            return self.take()
        # Only the last tokens can be the start of a stop string, so the others are decoded together.
        tokens = [token for token in tokens if token < self._vocabulary.size]
        last_count = _CHARACTER_BYTES * (self._matcher.longest + 1)
        self._decoder.add(self._shown(tokens[:-last_count]))
        self._matcher.shown = len(self._decoder.settled + self._decoder.unsettled.rstrip(REPLACEMENT))
        for token in tokens[-last_count:]:
            self._add_and_match(self._matcher, token, self._is_shown(token))
        return self.take()

    def add(self, tokens: list[int], is_last: bool = False, ends_with_stop_token: bool = False) -> int:
        """Adds tokens up to the one that completes a stop string, and returns how many that is."""
        shown_count = len(tokens)
        if ends_with_stop_token and self._include_stop is False:
            shown_count -= 1
        if self._matcher:
            return self._add_until_stop(self._matcher, tokens, shown_count, is_last)

        shown = self._shown(tokens[:shown_count])
        if self._decoder.takes_pieces:
            text = "".join(map(self._vocabulary.pieces.__getitem__, shown))
            if REPLACEMENT not in text:
                self._decoder.settled += text
                return len(tokens)
        if is_last:
            self._decoder.finish(shown)
        else:
            self._decoder.add(shown)
        return len(tokens)

    def take(self) -> str:
        """Returns the text that has been decided since the last call."""
        end = self._taken + len(self._decoder.settled)
        if self._match:
            end = self._match.end if self._include_stop else self._match.start
        elif self._matcher:
            end = self._matcher.decided
        text = self._decoder.settled[: end - self._taken]
        self._decoder.settled = self._decoder.settled[len(text) :]
        self._taken += len(text)
        return text

    def _is_shown(self, token: int) -> bool:
        return token < self._vocabulary.size and token not in self._hidden_ids

    def _shown(self, tokens: list[int]) -> list[int]:
        size = self._vocabulary.size
        hidden_ids = self._hidden_ids
        return [token for token in tokens if token < size and token not in hidden_ids]  # inlined for speed

    def _add_until_stop(self, matcher: StopMatcher, tokens: list[int], shown_count: int, is_last: bool) -> int:
        """Adds runs of tokens that have pieces in one go, and the others, like one that completes a stop, alone."""
        pieces = list(map(self._vocabulary.pieces.__getitem__, tokens[:shown_count]))
        if not self._hidden_ids.isdisjoint(tokens):
            pieces = [REPLACEMENT if tokens[at] in self._hidden_ids else piece for at, piece in enumerate(pieces)]
        pieces.append(REPLACEMENT)  # ends the last run

        count = min(len(tokens), self._tokens_before_stops)
        self._tokens_before_stops -= count
        for index, token in enumerate(tokens[:count]):
            self._add_and_match(matcher, token, index < shown_count and self._is_shown(token))
        while count < len(tokens) and not self._match:
            if self._decoder.takes_pieces and matcher.shown == self._taken + len(self._decoder.settled):
                count += self._add_pieces(matcher, pieces[count : pieces.index(REPLACEMENT, count)])
            if count < len(tokens):
                is_shown = count < shown_count and self._is_shown(tokens[count])
                self._match = self._add_and_match(matcher, tokens[count], is_shown)
                count += 1
        if is_last or self._match:
            self._decoder.finish([])
            self._matcher = None
        return count

    def _add_pieces(self, matcher: StopMatcher, pieces: list[str]) -> int:
        """Adds the pieces that come before the one that completes a stop string, and returns how many that is."""
        text = "".join(pieces)
        count = len(pieces)
        length = matcher.length_before_stop(text)
        if length < len(text):
            count = bisect.bisect_right(list(itertools.accumulate(map(len, pieces))), length)
            text = "".join(pieces[:count])
        matcher.add(text, is_shown=True)
        self._decoder.settled += text
        return count

    def _add_and_match(self, matcher: StopMatcher, token: int, is_shown: bool) -> Match | None:
        """Decodes a token, and gives the matcher the characters that it has not seen, settled or not."""
        if not is_shown:
            return matcher.add(self._vocabulary.spellings[token], is_shown=False)
        decoder = self._decoder
        decoder.add([token])
        seen = matcher.shown - self._taken
        unsettled = decoder.unsettled.rstrip(REPLACEMENT)
        new = decoder.settled[seen:] + unsettled[max(0, seen - len(decoder.settled)) :]
        return matcher.add(new, is_shown=True)
