"""Conversations of several turns, kept as token ids. What the engine drew is never tokenised again."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Self

from msgspec.structs import replace

from rollout import InvalidRequest, InvalidState, Sample, SamplingParams
from rollout.client.asynchronous import AsyncApi
from rollout.frontend.chat_template import checked_message, continues_final_message, render_chat, tokenizer_of
from rollout.frontend.detokenizer import REPLACEMENT, Detokenizer, Vocabulary
from rollout.frontend.response_formats import ResponseFormat, response_format
from rollout.frontend.response_parser import ParsedMessage, ResponseParser, open_region, supported
from rollout.frontend.tool_calls import CallReader, ToolCall, can_parse
from rollout.frontend.turns import ids_after_turn
from rollout.protocol.chats import clean_messages, clean_tools
from rollout.protocol.constraints import OutputSpan
from rollout.protocol.masks import SamplingMask
from rollout.protocol.outputs import Completion, FinishReason, RoutedExperts
from rollout.protocol.sampling_params import checked_number, sample_seed

Messages = Sequence[dict[str, Any]]


class Episode:
    """One conversation, with the fields of a `Sample` over all its turns. One task or thread plays it at a time.

    `loss_mask` is false on the tokens between the model's turns, and on those that were forced.
    """

    def __init__(self, tokenizer: Any, messages: Messages, **template_options: Any) -> None:
        """`tokenizer` may be a processor. `template_options`, such as `tools`, go to its `apply_chat_template`."""
        self._tokenizer = tokenizer_of(tokenizer)
        self._options: dict[str, Any] = template_options | {"tools": clean_tools(template_options.get("tools"))}
        self._opening = clean_messages(messages)
        try:
            self._turn_start = render_chat(self._tokenizer, self._opening, **self._options)  # the text before a turn
        except ValueError as error:
            raise InvalidRequest(f"The messages cannot be rendered: {error}") from error
        self._start(self._encode(self._turn_start), self._opening)
        self._prefill: str | None = None  # the start of the model's first message, if the opening gives it
        if continues_final_message(self.messages, self._options):
            self._prefill = checked_message(self._opening.pop())["content"]
            self._turn_start = self._turn_start[: self._turn_start.rfind(self._prefill.strip())]
            self._options |= {"add_generation_prompt": True, "continue_final_message": False}  # for later turns

    @classmethod
    def from_ids(cls, prompt_ids: list[int], messages: Messages) -> Self:
        """Returns an episode whose turns were drawn elsewhere, and are given to `append`. It cannot be played on."""
        episode = cls.__new__(cls)
        episode._tokenizer = None
        episode._start(prompt_ids, messages)
        return episode

    def _start(self, prompt_ids: list[int], messages: Messages) -> None:
        self._unanswered: list[int] | None = []  # tokens that wait for the model's turn; None right after one
        self.messages = list(messages)
        self.prompt_ids = prompt_ids
        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        self.weight_versions: list[int] = []
        self.loss_mask: list[bool] = []
        self.spans: list[OutputSpan] = []  # where the tokens of each request are
        self.sampling_mask: SamplingMask | None = None  # with empty rows for a turn that has none
        self.routed_experts: RoutedExperts | None = None
        self.turns: list[Completion] = []
        self.finish_reason: FinishReason | None = None
        self.error: str | None = None

    @property
    def next_prompt(self) -> list[int]:
        return self.prompt_ids + self.token_ids + (self._unanswered or [])

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The well-formed calls in the model's last message, each with an `id`, a `name` and its `arguments`."""
        if self._tokenizer is not None and self._options["tools"]:
            remedy = "Read the calls from the turn's text"
            if not supported(self._response_format(), f"{remedy}, or upgrade").call:
                raise InvalidRequest(f"This chat template has no known form for tool calls. {remedy}")
        last = next((message for message in reversed(self.messages) if message["role"] == "assistant"), {})
        return [ToolCall.from_dict(call) for call in last.get("tool_calls", ())] if self.turns else []

    def add_sample(self, sample: Sample) -> None:
        """Adds the model's turn, drawn from `next_prompt`. With no messages in between it extends the turn before."""
        self._require_tokenizer()
        if sample.prompt_ids != self.next_prompt:
            raise InvalidRequest("This sample was not drawn from the episode's next_prompt")
        if self._unanswered is None:
            if self.turns[-1].text.endswith(REPLACEMENT):
                self.turns[-1].text = self._text_before(sample)
            self._extend([], sample)
        else:
            if self.turns or self._prefill is None:
                self._prefill = None
                self.messages.append({"role": "assistant"})
            self.append(self._unanswered, sample)
        self.routed_experts = sample.routed_experts  # which cover its prompt, and so all the turns before
        self.messages[-1] = self._parsed_turn().to_dict()

    def append(self, between: list[int], turn: Completion) -> None:
        """Adds a turn, after the ids that came between it and the one before. It leaves `messages` as they are."""
        self.turns.append(Completion())
        self._extend(between, turn)

    def _extend(self, between: list[int], sample: Completion) -> None:
        self.turns[-1].add(replace(sample, routed_experts=None))
        start = len(self.token_ids) + len(between)
        self.spans.append(OutputSpan(start, start + len(sample.token_ids), getattr(sample, "constraint", None)))
        self._extend_sampling_mask(between, sample)
        self.token_ids += between + sample.token_ids
        self.logprobs += [0.0] * len(between) + sample.logprobs
        self.weight_versions += [-1] * len(between) + sample.weight_versions
        self.loss_mask += [False] * len(between) + (sample.loss_mask or [True] * len(sample.token_ids))
        self._unanswered = None
        self.finish_reason = sample.finish_reason
        self.error = sample.error

    def _response_format(self) -> ResponseFormat:
        return response_format(self._tokenizer, self._options["tools"], self._options.get("chat_template"))

    def _parsed_turn(self) -> ParsedMessage:
        """Parses the last turn as the server would. An old transformers leaves it as text, and `tool_calls` says so."""
        text = (self._prefill or "") + self.turns[-1].text
        if not can_parse():
            return ParsedMessage("", text, [])
        found = self._response_format()
        calls = CallReader(found, self._options["tools"] or [])
        parser = ResponseParser(found, calls, open_region(found, self._turn_start))
        return ParsedMessage.of(parser.feed(text, self.finish_reason or "abort"))

    def _extend_sampling_mask(self, between: list[int], sample: Completion) -> None:
        if self.sampling_mask is None and sample.sampling_mask is not None:
            self.sampling_mask = SamplingMask.of([[]] * len(self.token_ids))
        if self.sampling_mask is not None:
            self.sampling_mask.extend([token] for token in between)
            self.sampling_mask.extend(sample.sampling_mask or [[]] * len(sample.token_ids))

    def _text_before(self, sample: Sample) -> str:
        """Returns the text of a turn that was cut inside a character, without the half that `sample` completes."""
        vocabulary = Vocabulary(self._tokenizer)
        hidden_ids = {self._tokenizer.eos_token_id, self._tokenizer.pad_token_id}

        def text_from(start: int) -> str:
            detokenizer = Detokenizer(vocabulary, sample.prompt_ids[:start], SamplingParams(), hidden_ids)
            detokenizer.add(sample.prompt_ids[start:] + sample.token_ids, is_last=True)
            return detokenizer.take()

        turn_start = len(sample.prompt_ids) - len(self.turns[-1].token_ids)
        return text_from(turn_start).removesuffix(text_from(len(sample.prompt_ids)))

    def add_messages(self, messages: Messages) -> None:
        """Adds all the messages that answer the model's turn: tool results, or a user's reply."""
        self._require_tokenizer()
        if self._unanswered is not None:
            raise InvalidState("It is the model's turn. Add all the messages that answer a turn in one call")
        messages = clean_messages(messages)
        self._unanswered = ids_after_turn(
            self._tokenizer, self._opening, self.messages[-1], self.turns[-1], messages, self._options, self._encode
        )
        self._turn_start = self._tokenizer.decode(self._unanswered)
        self.messages += messages

    def _require_tokenizer(self) -> None:
        if self._tokenizer is None:
            raise InvalidState("This episode was drawn elsewhere, and cannot be played on")

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))


Environment = Callable[[Episode], Messages | Awaitable[Messages | None] | None]


async def run_episodes(
    engine: AsyncApi, episodes: Sequence[Episode], environment: Environment, params: SamplingParams, max_turns: int
) -> None:
    """Plays each episode at its own pace, until `environment` answers a turn with no messages.

    `params` are for one turn.
    """
    if params.n != 1:
        raise InvalidRequest(f"n must be 1, not {params.n}: make an Episode for each sample of a group")
    checked_number("max_turns", max_turns, int, 1, 1e9)
    status = await engine.status()

    async def play(index: int, episode: Episode) -> None:
        seeded = replace(params, seed=sample_seed(params.seed, index, 0))
        while True:
            (sample,) = await engine.generate([episode.next_prompt], seeded)
            episode.add_sample(sample)
            if episode.finish_reason in ("abort", "error") or len(episode.turns) >= max_turns:
                return
            answer = environment(episode)
            messages = await answer if inspect.isawaitable(answer) else answer
            if not messages:
                return
            episode.add_messages(messages)
            if len(episode.next_prompt) >= status.max_model_len:
                episode.error = status.lowered_limit_error
                episode.finish_reason = "error" if episode.error else "length"
                return

    tasks = [asyncio.create_task(play(index, episode)) for index, episode in enumerate(episodes)]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
