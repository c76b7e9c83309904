"""The request that every dialect translates a chat to, and its prompt."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

import msgspec

from rollout.frontend.tokenizer import Tokenizer
from rollout.protocol.chats import plain_data
from rollout.protocol.errors import InvalidRequest
from rollout.protocol.sampling_params import SamplingParams
from rollout.server.state import ServerState

MAX_MESSAGES = 16384  # in one request. Some templates take time that is quadratic in their number


class NamedTool(NamedTuple):
    """The `tool_choice` that forces a call of one function."""

    name: str


ToolChoice = Literal["auto", "none", "required"] | NamedTool


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    """What a dialect has translated its body to. Messages and tools are as in OpenAI's chat completions."""

    messages: list[dict[str, Any]]
    params: SamplingParams
    request_id: str
    stream: bool = False
    tools: list[dict[str, Any]] = field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    separate_reasoning: bool = True
    template_variables: dict[str, Any] = field(default_factory=dict)
    add_special_tokens: bool = False

    def for_policy(self, policy: str | None) -> Self:
        return replace(self, params=msgspec.structs.replace(self.params, policy=policy))


class _TextPart(msgspec.Struct):
    """A part of a message's content. Only text is served."""

    type: Literal["text"]
    text: str


class _Message(msgspec.Struct):
    """What is checked of a message. The template gets its other keys too."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_TextPart] | None = None
    tool_calls: list[dict[str, Any]] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


def effort_variables(effort: str | None) -> dict[str, Any]:
    """Returns the template's variables for one of OpenAI's reasoning efforts."""
    return {"enable_thinking": effort != "none", "reasoning_effort": effort} if effort else {}


def with_system_prompt(system: str | None, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Joins a system prompt and the system messages that open a chat into one, since many templates take no more."""
    opening = list(itertools.takewhile(lambda message: message["role"] in ("system", "developer"), messages))
    text = "\n\n".join(filter(None, [system, *(message["content"] for message in opening)]))
    rest = messages[len(opening) :]
    return [{"role": "system", "content": text}, *rest] if text else rest


def template_messages(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns messages as chat templates want them: a tool call's arguments parsed, and `developer` as `system`."""
    if len(messages) > MAX_MESSAGES:
        raise ValueError(f"a chat may have at most {MAX_MESSAGES} messages")
    return [_for_template(message) for message in messages]


def _for_template(given: dict[str, Any]) -> dict[str, Any]:
    message = msgspec.convert(given, _Message)
    reasoning = message.reasoning_content or message.reasoning
    is_empty_reply = message.role == "assistant" and "content" in given  # which some clients send back as null
    if message.content is None and not message.tool_calls and not reasoning and not is_empty_reply:
        raise ValueError("a message needs content or tool_calls")
    result = {"content": ""} | {name: value for name, value in given.items() if value is not None}
    result.pop("cache_control", None)  # agents move it to their last message, which leaves the chat the same
    if message.role == "developer":
        result["role"] = "system"
    if message.tool_calls:
        result["tool_calls"] = [_with_parsed_arguments(call) for call in message.tool_calls]
    if reasoning:
        result["reasoning_content"] = reasoning
    return result


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    if isinstance(arguments, str):
        with contextlib.suppress(msgspec.DecodeError):  # a model may have written it
            arguments = msgspec.json.decode(arguments or "{}")
    return call | {"function": call["function"] | {"arguments": arguments}}


def tokenizer_of(state: ServerState) -> Tokenizer:
    if not state.tokenizer:
        raise InvalidRequest("messages needs a tokenizer, and the model has none. Start with --tokenizer")
    return state.tokenizer


class TemplateInputs(NamedTuple):
    """A request as the chat template gets it."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None
    variables: dict[str, Any]

    @classmethod
    def of(cls, request: ChatRequest) -> Self:
        # As in vLLM and SGLang, a last assistant message is continued only on request.
        variables = {"continue_final_message": False} | plain_data("chat_template_kwargs", request.template_variables)
        return cls(template_messages(request.messages), plain_data("tools", request.tools) or None, variables)


@contextlib.contextmanager
def refusing_bad_chats() -> Iterator[None]:
    """Turns any error into a refusal of the messages. A template is code, and can raise anything."""
    try:
        yield
    except Exception as error:
        raise InvalidRequest(f"messages cannot be tokenised ({type(error).__name__}: {error})") from error


def encode_chat(state: ServerState, request: ChatRequest) -> list[int]:
    """Returns the token ids of a chat. It blocks, so it runs in a thread."""
    tokenizer = tokenizer_of(state)
    with refusing_bad_chats():
        return tokenizer.encode_chat(*TemplateInputs.of(request), request.add_special_tokens)
