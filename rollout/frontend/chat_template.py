"""The one place where a chat is rendered as a prompt."""

import copy
import functools
import itertools
import re
import secrets
from collections.abc import Callable
from typing import Any

from rollout.frontend.response_formats import GPT_OSS, response_format
from rollout.frontend.tool_calls import function_of
from rollout.protocol.chats import clean_messages

_MAX_ROLES = 32
_MEDIA_PART = re.compile(r"(input_)?(image|video|audio)(_url)?")


def render_chat(tokenizer: Any, messages: Any, first_checked: int = 0, /, **options: Any) -> str:
    """Renders a chat as a prompt. `options`, such as `tools`, go to the tokenizer's `apply_chat_template`.

    Unless the options say otherwise, a last assistant message is continued, and any other is followed by the start of
    the assistant's turn. It raises whatever the template does, and ValueError if the template would drop something.
    Messages before `first_checked` are only context, which it may drop.
    """
    messages = [checked_message(message) for message in clean_messages(messages)]
    options["continue_final_message"] = continues_final_message(messages, options)
    options.setdefault("add_generation_prompt", not options["continue_final_message"])
    needs_parts = False
    if getattr(tokenizer, "chat_template", None):  # Mistral's own tokenizer renders chats without one
        template = tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))
        needs_parts = _needs_parts(tokenizer, template)
        if response_format(tokenizer, options.get("tools"), template).name == GPT_OSS.name:
            messages = [_with_thinking(message) for message in messages]
            options["tools"] = [_with_description(tool) for tool in options.get("tools") or ()] or None

    def render(messages: list[dict[str, Any]], **changes: Any) -> str:
        if needs_parts:
            messages = [_in_parts(message) for message in messages]
        return str(tokenizer.apply_chat_template(messages, **options | changes | {"tokenize": False}))

    messages = _with_calls_shown(messages, render)
    chat = render(messages)
    if not first_checked and options.get("tools") and chat == render(messages, tools=None):
        raise ValueError("this model's chat template has no place for tools")
    _check_roles_are_shown(messages, first_checked, chat, render)
    return chat


def tokenizer_of(processor: Any) -> Any:
    """Returns a multimodal processor's tokenizer, with the processor's chat template. A tokenizer is its own."""
    if hasattr(processor, "encode"):
        return processor
    tokenizer = copy.copy(processor.tokenizer)
    use_processors_template(tokenizer, processor.chat_template)
    return tokenizer


def use_processors_template(tokenizer: Any, template: Any) -> None:
    """Gives a tokenizer its processor's template, if there is one. Its own stays for tools, which that may not show."""
    if isinstance(template, str) and isinstance(tokenizer.chat_template, str) and "tools" not in template:
        tokenizer.chat_template = {"default": template, "tool_use": tokenizer.chat_template}
    elif template:
        tokenizer.chat_template = template


@functools.lru_cache(8)
def _needs_parts(tokenizer: Any, template: str) -> bool:
    """Says whether a template shows text only if it is in a list of parts, as many multimodal ones do."""
    message = {"role": "user", "content": secrets.token_hex(8)}

    def shows(given: dict[str, Any]) -> bool:
        try:
            return message["content"] in tokenizer.apply_chat_template([given], chat_template=template, tokenize=False)
        except Exception:  # a template is code, and can raise anything
            return False

    return not shows(message) and shows(_in_parts(message))


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    content = message.get("content")
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _with_thinking(message: dict[str, Any]) -> dict[str, Any]:
    """Returns a message with its reasoning as gpt-oss's template wants it. That allows no text beside it and a call."""
    thinking = message.get("reasoning_content")
    if not thinking:
        return message
    if message.get("tool_calls") and message.get("content"):
        return message | {"thinking": f"{thinking}\n\n{message['content']}", "content": ""}
    return message | {"thinking": thinking}


def _with_description(tool: Any) -> Any:
    """Returns a tool with a description, which APIs leave optional and gpt-oss's template does not."""
    return tool if callable(tool) else tool | {"function": {"description": ""} | function_of(tool)}


def _check_roles_are_shown(
    messages: list[dict[str, Any]], first_checked: int, chat: str, render: Callable[..., str]
) -> None:
    """Raises ValueError if the template skips a role, as templates do with one that they do not know.

    Some also show only a chat's first system message, so its last is checked too.
    """
    first_uses = {messages[at]["role"]: at for at in reversed(range(first_checked, len(messages)))}
    if len(first_uses) > _MAX_ROLES:
        raise ValueError(f"messages may have at most {_MAX_ROLES} different roles")
    places = {at for role, at in first_uses.items() if role not in ("user", "assistant")}
    places.update([at for at in range(first_checked, len(messages)) if messages[at]["role"] == "system"][-1:])
    for at in places:
        role = messages[at]["role"]
        changed = list(messages)
        changed[at] = changed[at] | {"content": secrets.token_hex(8)}
        if chat == render(changed):
            raise ValueError(f"this model's chat template shows nothing for a message with the role {role!r:.40}")


def _with_calls_shown(messages: list[dict[str, Any]], render: Callable[..., str]) -> list[dict[str, Any]]:
    """Returns the messages with the empty content that the template wants beside tool calls.

    Qwen3's first template fails unless that is a string, and DeepSeek R1's leaves the calls out unless it is None.
    """
    places = [at for at, message in enumerate(messages) if message.get("tool_calls") and not message.get("content")]
    if not places:
        return messages
    for empty in ({}, {"content": None}, {"content": ""}):
        candidate = list(messages)
        for at in places:
            candidate[at] = messages[at] | empty
        try:
            if _shows_calls(candidate, places[-1], render):
                return candidate
            failure = "it shows nothing for them"
        except Exception as error:  # a template is code, and can raise anything
            failure = str(error)
    raise ValueError(f"this model's chat template cannot show this chat with its tool_calls: {failure}")


def _shows_calls(messages: list[dict[str, Any]], at: int, render: Callable[..., str]) -> bool:
    chat = render(messages)
    without_calls = list(messages)
    without_calls[at] = {key: value for key, value in messages[at].items() if key != "tool_calls"}
    try:
        return chat != render(without_calls)
    except Exception:  # so the template reads them
        return True


def continues_final_message(messages: list[dict[str, Any]], options: dict[str, Any]) -> bool:
    """Tells whether the model goes on with the last message, or else starts a new one."""
    if "continue_final_message" in options:
        return bool(options["continue_final_message"])
    last = messages[-1]
    # Continuing cuts the prompt at the end of the content, which would lose the calls that come after it.
    is_prefill = last.get("role") == "assistant" and not last.get("tool_calls")
    return is_prefill and not options.get("add_generation_prompt")


def needs_special_tokens(tokenizer: Any, text: str) -> bool:
    """Tells whether a text prompt needs what the tokenizer puts first, such as BOS or GLM's `[gMASK]<sop>`.

    A chat that was rendered beforehand has its own.
    """
    encoded = tokenizer("a", return_special_tokens_mask=True)
    count = sum(itertools.takewhile(bool, encoded["special_tokens_mask"]))
    opening = "".join(tokenizer.convert_ids_to_tokens(encoded["input_ids"][:count]))
    return not (opening and text.startswith(opening))


def checked_message(message: dict[str, Any]) -> dict[str, Any]:
    """Returns a message with its text parts joined. Templates render parts, or a misspelt key, as nothing."""
    if "role" not in message or not {"content", "tool_calls"} & message.keys():
        raise ValueError(f"a chat message needs a 'role' and a 'content', but got {message!r:.80}")
    parts = message.get("content")
    if isinstance(parts, list):
        _refuse_media(parts)
    if not isinstance(parts, list) or (message["role"] == "tool" and not _are_text(parts)):  # a tool's own list
        return message
    if not _are_text(parts):
        raise ValueError(f"a message's content can have only parts of the type 'text', but got {parts!r:.80}")
    return message | {"content": "\n".join(part["text"] for part in parts)}


def _refuse_media(parts: list[Any]) -> None:
    for part in parts:
        kind = str(part.get("type")) if isinstance(part, dict) else ""
        if _MEDIA_PART.fullmatch(kind):
            raise ValueError(f"the engine takes only text, also for a multimodal model, but a message has {kind!r}")


def _are_text(parts: list[Any]) -> bool:
    return all(isinstance(part, dict) and part.get("type") == "text" and "text" in part for part in parts)
