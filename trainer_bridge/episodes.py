"""Conversations of several turns, kept as token ids. What the engine drew is never tokenised again."""

import asyncio
import inspect
import secrets
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from msgspec.structs import replace

from rollout import InvalidRequest, InvalidState, Sample, SamplingParams
from rollout.client.asynchronous import AsyncApi
from rollout.frontend.chat_template import checked_message, continues_final_message, render_chat, tokenizer_of
from rollout.frontend.detokenizer import REPLACEMENT, Detokenizer, Vocabulary
from rollout.protocol.chats import clean_messages, clean_tools
from rollout.protocol.masks import SamplingMask
from rollout.protocol.outputs import Completion, FinishReason, RoutedExperts
from rollout.protocol.sampling_params import checked_number, sample_seed

Messages = Sequence[dict[str, Any]]


class Episode:
    """One conversation, with the fields of a `Sample` over all its turns. One task or thread plays it at a time.

    `loss_mask` is false on the tokens between the model's turns.
    """

    def __init__(self, tokenizer: Any, messages: Messages, **template_options: Any) -> None:
        """`tokenizer` may be a processor. `template_options`, such as `tools`, go to its `apply_chat_template`."""
        self._tokenizer = tokenizer_of(tokenizer)
        self._options = template_options | {"tools": clean_tools(template_options.get("tools"))}
        self._unanswered: list[int] | None = []  # tokens that wait for the model's turn; None right after one
        self.messages = clean_messages(messages)
        self.prompt_ids = self._encode(self._render(self.messages))
        self._opening = list(self.messages)
        self._prefill: str | None = None  # the start of the model's first message, if the opening gives it
        if continues_final_message(self.messages, self._options):
            self._prefill = checked_message(self._opening.pop())["content"]
            self._options["add_generation_prompt"] = True
        self._options["continue_final_message"] = False  # it is for the opening alone
        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        self.weight_versions: list[int] = []
        self.loss_mask: list[bool] = []
        self.sampling_mask: SamplingMask | None = None
        self.routed_experts: RoutedExperts | None = None
        self.turns: list[Completion] = []
        self.finish_reason: FinishReason | None = None
        self.error: str | None = None

    @property
    def next_prompt(self) -> list[int]:
        return self.prompt_ids + self.token_ids + (self._unanswered or [])

    def add_sample(self, sample: Sample) -> None:
        """Adds the model's turn, drawn from `next_prompt`. With no messages in between it extends the turn before."""
        if sample.prompt_ids != self.next_prompt:
            raise InvalidRequest("This sample was not drawn from the episode's next_prompt")
        if self.turns and (sample.sampling_mask is None) != (self.sampling_mask is None):
            raise InvalidRequest("Either all turns of an episode have a sampling_mask, or none has")
        between = self._unanswered or []
        if self._unanswered is not None:
            if self.turns or self._prefill is None:
                self._prefill = None
                self.messages.append({"role": "assistant"})
            self.turns.append(Completion())
        turn = self.turns[-1]
        if turn.text.endswith(REPLACEMENT):
            turn.text = self._text_before(sample)
        turn.add(replace(sample, routed_experts=None))
        self.routed_experts = sample.routed_experts  # which cover its prompt, and so all the turns before
        self.messages[-1]["content"] = (self._prefill or "") + turn.text
        self.token_ids += between + sample.token_ids
        self.logprobs += [0.0] * len(between) + sample.logprobs
        self.weight_versions += [-1] * len(between) + sample.weight_versions
        self.loss_mask += [False] * len(between) + [True] * len(sample.token_ids)
        if sample.sampling_mask is not None:
            if self.sampling_mask is None:
                self.sampling_mask = SamplingMask()
            for token in between:
                self.sampling_mask.append([token])
            self.sampling_mask.extend(sample.sampling_mask)
        self._unanswered = None
        self.finish_reason = sample.finish_reason
        self.error = sample.error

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
        if self._unanswered is not None:
            raise InvalidState("It is the model's turn. Add all the messages that answer a turn in one call")
        # Templates rewrite earlier turns (Qwen3's drops their reasoning), so only what follows a stand-in is used.
        marker = secrets.token_hex(16)
        messages = clean_messages(messages)
        before = [*self._opening, {"role": "assistant", "content": marker}]
        parts = self._render([*before, *messages], first_checked=len(before)).split(marker)
        if len(parts) != 2:
            raise InvalidRequest("The chat template must show an assistant's message once, as it is")
        if parts[1] in self._render(before, first_checked=len(before)):
            raise InvalidRequest(f"The chat template shows nothing for {messages!r:.200}")
        self._unanswered = self._without_second_ending(self._encode(parts[1]))
        self.messages += messages

    def _without_second_ending(self, ids: list[int]) -> list[int]:
        """Drops the template's end of turn from `ids` if the model has drawn its own."""
        special = {id for id, token in self._tokenizer.added_tokens_decoder.items() if token.special}
        turn = self.turns[-1]
        start = next(index for index, id in enumerate(ids) if id in special or self._tokenizer.decode([id]).strip())
        if turn.finish_reason != "stop" or turn.token_ids[-1] not in special or ids[start] not in special:
            return ids
        # An EOS ends a turn, but a tag such as </tool_call> that only stopped the sample does not.
        last = turn.token_ids[-1]
        is_tag = isinstance(turn.stop_reason, str) or turn.text.endswith(self._tokenizer.decode([last]))
        return ids if is_tag and last != ids[start] else ids[start + 1 :]

    def _render(self, messages: Messages, first_checked: int = 0) -> str:
        try:
            return render_chat(self._tokenizer, messages, first_checked, **self._options)
        except ValueError as error:
            raise InvalidRequest(f"The messages cannot be rendered: {error}") from error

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
