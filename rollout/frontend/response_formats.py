"""How each family of chat templates marks reasoning and tool calls in a model's reply."""

import functools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

GEMMA_QUOTE = '<|"|>'


@dataclass(frozen=True)
class Region:
    """A part of a reply, between two delimiters. One that has no `close` runs to the end of the reply."""

    kind: Literal["reasoning", "text", "call"]
    open: str
    close: str | None


@dataclass(frozen=True, eq=False)
class ResponseFormat:
    """The markup of one family's replies. No delimiter may occur in another, except at its end."""

    name: str
    regions: tuple[Region, ...] = ()
    dropped: tuple[str, ...] = ()  # markup between the regions
    turn_starts: tuple[str, ...] = ()  # the model's turn is what follows the last of these in a prompt
    call: dict[str, Any] | None = None  # the field of a transformers response template that reads one call's region
    call_end: str = ""  # what ends a call in the chat template, after a last argument that is a string
    rewrite_call: Callable[[str], str] = str  # applied to a call's region before it is read

    @property
    def reasoning(self) -> Region | None:
        return next((region for region in self.regions if region.kind == "reasoning"), None)

    def without(self, kind: str) -> "ResponseFormat":
        """Returns the format in which regions of this kind are plain text."""
        return _without(self, kind)


@functools.cache
def _without(full: ResponseFormat, kind: str) -> ResponseFormat:
    regions = tuple(region for region in full.regions if region.kind != kind)
    return replace(full, regions=regions, call=None, call_end="") if kind == "call" else replace(full, regions=regions)


def _call_field(opening: str, **reading: Any) -> dict[str, Any]:
    """Returns the field for a call whose `opening` has the function's name, and is followed by its arguments."""
    transform = {"function": {"name": "{name}", "arguments": "{content}"}}
    return {"open_pattern": rf"\A{opening}", "content": "json", "transform": transform} | reading


def _tagged_call_field(opening: str, key: str, value_start: str, value_end: str, ending: str) -> dict[str, Any]:
    """Returns the field for a call whose arguments are in tags.

    transformers skips what lies between the tags, so a lookahead first checks that the call has nothing else.
    """
    is_whole = rf"(?=(?:\s*+{key}[^<>\n]++{value_start}(?>.*?{value_end}))*+\s*+{ending}\Z)"
    tag_pattern = rf"{key}(?P<key>[^<>\n]++){value_start}(?P<value>.*?){value_end}"
    return _call_field(opening + is_whole, content="xml-inline", content_args={"tag_pattern": tag_pattern})


def _gemma_call_in_json(call: str) -> str:
    """Rewrites the arguments of a Gemma call as JSON.

    transformers can do that too, but in time that is quadratic in the strings, and not for a key such as `file-name`.
    """
    parts = call.split(GEMMA_QUOTE)
    if len(parts) % 2 == 0:
        raise ValueError("a string is not closed")
    parts[1::2] = map(json.dumps, parts[1::2])
    parts[::2] = (re.sub(r'(?<=[{,])\s*+([^\s{}\[\],:"]++)\s*+:', r'"\1":', part) for part in parts[::2])
    return "".join(parts)


_THINK = Region("reasoning", "<think>", "</think>")
_TOOL_CALL = Region("call", "<tool_call>", "</tool_call>")
_TURN_STARTS = ("<|im_start|>assistant", "<|assistant|>", "<\uff5cAssistant\uff5c>")

PLAIN = ResponseFormat("plain", (_THINK,), turn_starts=_TURN_STARTS)
HERMES = ResponseFormat(
    "hermes",
    (_THINK, _TOOL_CALL),
    turn_starts=_TURN_STARTS,
    call={"open_pattern": r"\A<tool_call>", "content": "json", "transform": {"function": "{content}"}},
    call_end="</tool_call>",
)
QWEN_XML = replace(
    HERMES,
    name="qwen_xml",
    # A value keeps all its white space but the newline at each end, since it may be indented code.
    call=_tagged_call_field(
        r"<tool_call>\s*+<function=(?P<name>[^<>\n]++)>",
        "<parameter=",
        r">\n?+",
        r"\n?</parameter>",
        r"</function>\s*+",
    ),
)
GLM = replace(
    HERMES,
    name="glm",
    call=_tagged_call_field(
        r"<tool_call>\s*+(?P<name>[\w.:-]++)", "<arg_key>", r"</arg_key>\s*+<arg_value>", "</arg_value>", ""
    ),
)
LLAMA3 = ResponseFormat(
    "llama3",
    (_THINK, *(Region("call", start, None) for start in ("<|python_tag|>", '{"name"', '{"type": "function"'))),
    turn_starts=("<|start_header_id|>assistant",),
    call=_call_field(
        r'(?:<\|python_tag\|>)?\s*+\{\s*+(?:"type":\s*+"function",\s*+)?"name":\s*+"(?P<name>[^"]++)",\s*+'
        r'"(?:parameters|arguments)":',
        close_pattern=r"\}\s*+\Z",
    ),
    call_end='"}}',
)
GEMMA4 = ResponseFormat(
    "gemma4",
    (Region("reasoning", "<|channel>thought", "<channel|>"), Region("call", "<|tool_call>", "<tool_call|>")),
    dropped=("<|tool_response>",),
    turn_starts=("<|turn>model", "<tool_response|>"),
    call=_call_field(r"<\|tool_call>call:(?P<name>[^\s{]++)"),
    call_end="<tool_call|>",
    rewrite_call=_gemma_call_in_json,
)
# The recipient of a call comes before the channel in the chat template, and mostly after it in what the model writes.
_RECIPIENTS = (" to=", "<|channel|>commentary to=", "<|channel|>analysis to=")
GPT_OSS = ResponseFormat(
    "gpt_oss",
    (
        Region("reasoning", "<|channel|>analysis<|message|>", "<|end|>"),
        Region("text", "<|channel|>final<|message|>", "<|end|>"),
        Region("text", "<|channel|>final <|constrain|>json<|message|>", "<|end|>"),
        Region("text", "<|channel|>commentary<|message|>", "<|end|>"),
        *(Region("call", recipient, "<|call|>") for recipient in _RECIPIENTS),
    ),
    dropped=("<|start|>assistant",),
    turn_starts=("<|start|>assistant",),
    call=_call_field(r"(?:<\|channel\|>\w++)? to=(?:functions\.)?+(?P<name>[^\s<]++).{0,80}?<\|message\|>"),
    call_end='"}',
)

# A chat template has the first format whose signs it holds.
_SIGNS = {
    GPT_OSS: ("<|channel|>", "<|message|>", "<|call|>"),
    GEMMA4: ("<|tool_call>call:",),
    GLM: ("<tool_call>", "<arg_key>"),
    QWEN_XML: ("<tool_call>", "<function=", "<parameter="),
    HERMES: ("<tool_call>", "arguments"),
    LLAMA3: ("<|start_header_id|>", '"parameters": '),
    PLAIN: (),
}


def response_format(tokenizer: Any, tools: list[Any] | None = None, chat_template: str | None = None) -> ResponseFormat:
    """Returns the format of the replies to a chat, by the template that renders it. Without tools it has no calls."""
    has_template = chat_template or getattr(tokenizer, "chat_template", None)
    found = _format_of(tokenizer.get_chat_template(chat_template, tools) if has_template else "")
    return found if tools else found.without("call")


@functools.lru_cache(8)
def _format_of(template: str) -> ResponseFormat:
    found = next(each for each, signs in _SIGNS.items() if all(sign in template for sign in signs))
    # A model whose template knows no such tags writes them because its prompt asks for them, and so as text.
    return found.without("reasoning") if found.reasoning == _THINK and "think>" not in template else found
