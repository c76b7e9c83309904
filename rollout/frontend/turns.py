"""What a chat template puts between two of the model's turns, whose own ids are never tokenised again."""

import secrets
from collections.abc import Callable, Sequence
from typing import Any

from rollout.frontend.chat_template import render_chat
from rollout.frontend.response_formats import response_format
from rollout.protocol.errors import InvalidRequest
from rollout.protocol.outputs import Completion

Message = dict[str, Any]

_RECENT_MESSAGES = 16


def ids_after_turn(
    tokenizer: Any,
    history: Sequence[Message],
    reply: Message,
    turn: Completion,
    messages: Sequence[Message],
    options: dict[str, Any],
    encode: Callable[[str], list[int]],
) -> list[int]:
    """Returns the ids from the end of a turn that the model has drawn to the start of its next.

    `reply` is the turn as a parsed message. `history` comes before it, and `messages` answer it. `options` go to the
    chat template.
    """
    # Templates rewrite earlier turns (Qwen3's drops their reasoning), so only what follows a stand-in is used.
    marker = secrets.token_hex(16)
    found = response_format(tokenizer, options.get("tools"), options.get("chat_template"))
    calls = reply.get("tool_calls") if found.call_end else None
    before = [*_without_middle(history), _stand_in(marker, calls)]

    def text_after_stand_in(following: Sequence[Message], **changes: Any) -> str:
        is_prefill = bool(following and options.get("continue_final_message"))
        settings = options | {"continue_final_message": is_prefill} | changes
        try:
            parts = render_chat(tokenizer, [*before, *following], len(before), **settings).split(marker)
        except Exception as error:  # a template is code, and can raise anything
            raise InvalidRequest(f"The messages cannot be rendered: {error}") from error
        if len(parts) < 2 or (len(parts) > 2 and not calls):
            raise InvalidRequest("The chat template must show an assistant's message once, as it is")
        return parts[-1].partition(found.call_end)[2] if calls else parts[-1]

    text = text_after_stand_in(messages)
    if text in text_after_stand_in([]):
        raise InvalidRequest(f"The chat template shows nothing for {messages!r:.200}")
    ids = encode(text)

    # The template's end of turn is dropped if the model has drawn its own.
    special = {id for id, token in tokenizer.added_tokens_decoder.items() if token.special}
    start = next(index for index, id in enumerate(ids) if id in special or tokenizer.decode([id]).strip())
    if turn.finish_reason != "stop" or turn.token_ids[-1] not in special or ids[start] not in special:
        return ids
    last = turn.token_ids[-1]
    if last != ids[start]:
        # An EOS ends a turn, but a tag such as </tool_call> that only stopped the sample does not.
        is_tag = isinstance(turn.stop_reason, str) or turn.text.endswith(tokenizer.decode([last]))
        # GLM's turns have no end of their own, and nor have Gemma's calls. Their first token opens the next message.
        ending = text_after_stand_in([], add_generation_prompt=False).strip()
        if is_tag or not ending or ending in found.dropped:
            return ids
    return ids[start + 1 :]


def _without_middle(history: Sequence[Message]) -> list[Message]:
    """Returns a chat's first request and its latest turns. Gemma 4's template takes seconds for a whole long one."""
    roles = [message["role"] for message in history]
    first_request = roles.index("user") if "user" in roles else 0
    turns = [at for at, role in enumerate(roles) if role == "assistant" and at > first_request]
    older = [at for at in turns if at <= len(history) - _RECENT_MESSAGES]
    return [*history[: older[0]], *history[older[-1] :]] if older else list(history)


def _stand_in(marker: str, calls: list[Message] | None) -> Message:
    """Returns a message that ends with the marker. It keeps the calls' names and ids, which tools' results may show."""
    if not calls:
        return {"role": "assistant", "content": marker}
    marked = [call | {"function": call["function"] | {"arguments": {"marker": marker}}} for call in calls]
    return {"role": "assistant", "content": "", "tool_calls": marked}
