"""One request of a recording's agent: its settings, its prompt, and the turns that it leaves."""

import asyncio
import contextlib
import dataclasses
import secrets
from typing import Self

from msgspec.structs import replace

from rollout.frontend.chat_template import continues_final_message
from rollout.protocol.errors import InvalidRequest, RolloutError
from rollout.protocol.sampling_params import GRAMMAR_FIELDS, SamplingParams
from rollout.server.compat.blocks import require_whole
from rollout.server.compat.chat import Reply
from rollout.server.compat.chat_request import (
    ChatRequest,
    TemplateInputs,
    encode_chat,
    refusing_bad_chats,
    tokenizer_of,
)
from rollout.server.recordings.store import Recording
from rollout.server.recordings.turn_tree import Conversation, Turn, TurnPrompt
from rollout.server.state import ServerState

MAX_CHOICES = 64  # a request's `n`

# What an agent decides. All else is the trainer's, which must be able to compute every logprob again.
_AGENTS_SETTINGS = ("n", "top_logprobs")
_TEXT_SETTINGS = ("skip_special_tokens", "include_stop_str_in_output")  # the agent's, unless the trainer gives them
_ENDING_VARIABLES = ("add_generation_prompt", "continue_final_message")  # these change no earlier turn


def _least(*limits: int | None) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)


def turn_params(fixed: SamplingParams, asked: SamplingParams, seed: int | None) -> SamplingParams:
    """Returns the trainer's settings, with the agent's choice of what is returned. Either may end a turn sooner.

    The agent may give a grammar if the trainer has not. A turn keeps its constraints, so the trainer can follow them.
    """
    max_tokens = _least(fixed.max_tokens, asked.max_tokens)
    from_agent = _AGENTS_SETTINGS + (() if fixed.grammar_field else GRAMMAR_FIELDS)
    from_agent += tuple(name for name in _TEXT_SETTINGS if getattr(fixed, name) is None)
    return replace(
        fixed,
        seed=seed,
        max_tokens=max_tokens,
        min_tokens=_least(fixed.min_tokens, max_tokens),
        thinking_budget=_least(fixed.thinking_budget, asked.thinking_budget),
        return_entropy=fixed.return_entropy or asked.return_entropy,
        stop=(*(fixed.stop or ()), *(asked.stop or ())),
        stop_token_ids=(*(fixed.stop_token_ids or ()), *(asked.stop_token_ids or ())),
        **{name: getattr(asked, name) for name in from_agent},
    )


class RequestRecorder:
    """The `Recorder` of one request. It runs on the server's event loop, and tokenises on other threads."""

    def __init__(self, state: ServerState, recording: Recording, request_bytes: int = 0) -> None:
        self._state = state
        self._recording = recording
        self._request_bytes = request_bytes
        self._room = contextlib.ExitStack()
        self._prompt: TurnPrompt | None = None
        self._prefill = ""  # the start of the reply, if the request gives it
        self._num_unfinished = 1
        self._failure = "The agent left before the reply ended"  # unless a sample shows another cause

    def __enter__(self) -> Self:
        self._recording.drawing.add(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Tells the trainer of a reply that has broken off. The middleware tells it of an error that is raised."""
        self._room.close()
        self._recording.drawing.discard(self)
        if self._num_unfinished and not isinstance(error, Exception):
            self._recording.note_failure(self._failure)

    def adjust(self, request: ChatRequest) -> ChatRequest:
        if request.params.n > MAX_CHOICES:
            raise InvalidRequest(f"n may be at most {MAX_CHOICES} in a recording")
        if request.params.prompt_logprobs:
            raise InvalidRequest("prompt_logprobs cannot be had in a recording, which only generates")
        self._room.enter_context(self._recording.room_for_siblings((request.params.n - 1) * self._request_bytes))
        fixed = self._recording.settings.params
        self._num_unfinished = request.params.n
        return dataclasses.replace(
            request,
            params=turn_params(fixed, request.params, self._recording.next_seed()),
            request_id=f"recorded-{secrets.token_hex(16)}",  # an agent must not take the id of another's request
            template_variables=request.template_variables | (fixed.chat_template_kwargs or {}),
            add_special_tokens=request.add_special_tokens or bool(fixed.add_special_tokens),
        )

    async def prompt_ids(self, request: ChatRequest) -> list[int]:
        inputs, history = await asyncio.to_thread(self._read, request)
        parent = self._recording.tree.claim_parent(history, max_messages=len(inputs.messages) - 1)
        self._prompt = await asyncio.to_thread(self._encode, request, inputs, history, parent)
        return self._prompt.ids

    def drawn(self, reply: Reply) -> None:
        assert self._prompt
        try:
            require_whole(reply.sample)
        except RolloutError as error:
            self._failure = str(error)
            raise
        message = reply.message.to_dict()
        message["content"] = self._prefill + message["content"]
        turn = self._recording.tree.add(self._prompt, reply.sample, message)
        self._recording.count_bytes(turn.num_bytes)
        self._num_unfinished -= 1
        if not self._num_unfinished:
            self._recording.drawing.discard(self)

    def _read(self, request: ChatRequest) -> tuple[TemplateInputs, Conversation]:
        """Returns what the template gets, and the conversation before the reply."""
        with refusing_bad_chats():
            inputs = TemplateInputs.of(request)
            variables = {name: value for name, value in inputs.variables.items() if name not in _ENDING_VARIABLES}
            context = [inputs.tools, variables, request.add_special_tokens]
            conversation = Conversation(context, inputs.messages)
            if continues_final_message(inputs.messages, inputs.variables):
                self._prefill = conversation.pop()["content"]
            return inputs, conversation

    def _encode(
        self, request: ChatRequest, inputs: TemplateInputs, history: Conversation, parent: Turn | None
    ) -> TurnPrompt:
        """Returns the parent's ids followed by the later messages' or, if that cannot be, the whole chat's."""
        following = self._ids_after(parent, inputs) if parent else None
        if parent is None or following is None:
            return TurnPrompt(history, None, encode_chat(self._state, request))
        inherited = parent.all_ids()
        continued = TurnPrompt(history, parent, inherited + following, len(inherited))
        if not self._recording.settings.follow_template:
            return continued
        rendered = encode_chat(self._state, request)
        decode = tokenizer_of(self._state).vocabulary.decode
        return continued if decode(continued.ids) == decode(rendered) else TurnPrompt(history, None, rendered)

    def _ids_after(self, parent: Turn, inputs: TemplateInputs) -> list[int] | None:
        """Returns the ids of the messages after a turn, or None if the template cannot show those by themselves."""
        *history, reply = inputs.messages[: parent.num_messages]
        later = inputs.messages[parent.num_messages :]
        tokenizer = tokenizer_of(self._state)
        try:
            return tokenizer.ids_after_turn(history, reply, parent.recorded(), later, inputs.tools, inputs.variables)
        except Exception:  # a template can raise anything. If the messages are at fault, it will on the whole chat too
            return None
