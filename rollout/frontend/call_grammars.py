"""Writes the grammars, in llguidance's Lark, that force a model to call tools in its own format.

A grammar covers the answer alone: it starts after any reasoning, and ends before the token that stops the sample.
"""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from rollout.frontend import response_formats as formats
from rollout.frontend.response_formats import GEMMA_QUOTE, ResponseFormat
from rollout.frontend.tool_calls import function_of, parameters_of, properties_of, resolved
from rollout.protocol.errors import InvalidRequest
from rollout.protocol.sampling_params import MAX_GRAMMAR_LENGTH

_TOO_LARGE = f"tool_choice needs a grammar of the tools, which would have over {MAX_GRAMMAR_LENGTH} characters"
_AS_TEMPLATES_WRITE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NEWLINE = '"\\n"'
_TAG = re.compile(r"(<[^<>]+>)")

Schema = dict[str, Any]


class _Grammar:
    """Collects the rules of one grammar."""

    def __init__(self, added_tokens: dict[str, int]) -> None:
        self.rules: dict[str, str] = {}
        self._added_tokens = added_tokens
        self._length = 0

    def rule(self, body: str = "") -> str:
        """Adds a rule, and returns its name."""
        self._length += len(body) + 1
        if self._length > MAX_GRAMMAR_LENGTH:
            raise InvalidRequest(_TOO_LARGE)
        name = f"call_{len(self.rules)}"
        self.rules[name] = body
        return name

    def markup(self, text: str) -> str:
        """Returns the expression for a fixed text, in which a tag is one token if the vocabulary has it."""
        parts = filter(None, _TAG.split(text))
        return " ".join(
            f"<[{self._added_tokens[part]}]>" if part in self._added_tokens else _text(part) for part in parts
        )

    def text_until(self, tag: str) -> str:
        """Returns the expression for any text, and the tag that ends it."""
        if tag in self._added_tokens:
            return f"/(?s:.*)/ {self.markup(tag)}"
        pattern = re.escape(tag).replace("/", r"\/")
        self.rules["call_text[lazy]"] = f"/(?s:.*){pattern}/"
        return "call_text"

    def json(self, schema: Schema, root: Schema) -> str:
        """Returns the expression for the JSON of a schema, whose references lead into `root`."""
        if "$ref" in json.dumps(schema):
            schema = schema | {key: root[key] for key in ("$defs", "definitions") if key in root}
        # A keyword that llguidance lacks is ignored, since a tool must not become unusable by being forced.
        options = _AS_TEMPLATES_WRITE | {"lenient": True}
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': options})}")


def _text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _any_of(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def _required(schema: Schema) -> set[str]:
    required = schema.get("required")
    return set(map(str, required)) if isinstance(required, list) else set()


def _choices(schema: Schema) -> list[Any] | None:
    """Returns the values to which a schema is limited, if it lists them."""
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    return choices if isinstance(choices, list) and choices else None


def _alternatives(schema: Any) -> list[Schema]:
    """Splits a union into schemas that have at most one type each."""
    if not isinstance(schema, dict):
        return [{}]
    union = schema.get("anyOf") or schema.get("oneOf")
    if isinstance(union, list):
        return [each for choice in union for each in _alternatives(choice)]
    kinds = schema.get("type")
    return [schema | {"type": kind} for kind in kinds] if kinds and isinstance(kinds, list) else [schema]


def _json_arguments(grammar: _Grammar, tool: Schema) -> str:
    """Returns the expression for the arguments as a JSON object. By default it has only the keys that are named."""
    parameters = parameters_of(tool)
    closed = {"additionalProperties": False} if "properties" in parameters or not parameters else {}
    return grammar.json(closed | parameters | {"type": "object"}, parameters)


def _tagged_arguments(
    grammar: _Grammar, tool: Schema, start: Callable[[str], str], closing: str, after: str, padding: str = ""
) -> str:
    """Returns the expression for arguments in tags, where a string has no quotes.

    `start` gives the expression before a value, by its name. `padding` and the tag `closing` end a value. The
    expression `after` follows them.
    """
    value_end = grammar.markup(padding + closing)
    required = _required(parameters_of(tool))
    arguments = []
    for name, schema in properties_of(tool).items():
        values = []
        for each in _alternatives(schema):
            if each.get("type", "string") != "string":
                values.append(f"{grammar.json(each, parameters_of(tool))} {value_end}")
            elif choices := _choices(each):
                values += [f"{_text(str(choice))} {value_end}" for choice in choices]
            else:
                values.append(grammar.text_until(closing))
        argument = grammar.rule(f"{start(name)} {_any_of(values)} {after}")
        arguments.append(argument if name in required else f"{argument}?")
    return " ".join(arguments)


class _GemmaValues:
    """Writes the expressions for one tool's values in Gemma's notation, whose keys are bare and sorted."""

    def __init__(self, grammar: _Grammar, root: Schema) -> None:
        self._grammar = grammar
        self._root = root
        self._rules: dict[int, tuple[str, Any]] = {}  # by the id of a schema, which may contain itself
        self._quote = grammar.markup(GEMMA_QUOTE)
        self._any = grammar.rule()
        kinds = ("string", "number", "boolean", "null", "array", "object")
        grammar.rules[self._any] = _any_of(self._of_one_type({"type": kind}) for kind in kinds)

    def value(self, schema: Any) -> str:
        if not isinstance(schema, dict):
            return self._any
        if id(schema) not in self._rules:
            name = self._grammar.rule()
            self._rules[id(schema)] = (name, schema)
            alternatives = _alternatives(resolved(schema, self._root))
            self._grammar.rules[name] = self._grammar.rule(_any_of(map(self._of_one_type, alternatives)))
        return self._rules[id(schema)][0]

    def members(self, schema: Schema) -> str:
        """Returns the expression for what is between the braces of an object with known keys."""
        first = rest = '""'  # from a key on, with nothing before it and with something
        properties = schema.get("properties")
        required = _required(schema)
        for key in sorted(properties if isinstance(properties, dict) else (), key=str.lower, reverse=True):
            member = f"{_text(f'{key}:')} {self.value(schema['properties'][key])} {rest}"
            is_required = key in required
            first = self._grammar.rule(member if is_required else f"{member} | {first}")
            rest = self._grammar.rule(f'"," {member}' if is_required else f'"," {member} | {rest}')
        return first

    def _of_one_type(self, schema: Schema) -> str:
        if choices := _choices(schema):
            return _any_of(map(self._constant, choices))
        match schema.get("type"):
            case None:
                return self._any
            case "string":
                return f"{self._quote} {self._grammar.text_until(GEMMA_QUOTE)}"
            case "array":
                item = self.value(schema.get("items"))
                return f'"[" ({item} ("," {item})*)? "]"'
            case "object" if "properties" in schema:
                return f'"{{" {self.members(schema)} "}}"'
            case "object":
                member = f'/[A-Za-z0-9_]+/ ":" {self.value(schema.get("additionalProperties"))}'
                return f'"{{" ({member} ("," {member})*)? "}}"'
        return self._grammar.json(schema, self._root)

    def _constant(self, value: Any) -> str:
        return f"{self._quote} {_text(value)} {self._quote}" if isinstance(value, str) else _text(json.dumps(value))


def _hermes(grammar: _Grammar, name: str, tool: Schema) -> list[str]:
    start = _text(f'\n{{"name": {_text(name)}, "arguments": ')
    return [grammar.markup("<tool_call>"), start, _json_arguments(grammar, tool), grammar.markup("}\n</tool_call>")]


def _qwen_xml(grammar: _Grammar, name: str, tool: Schema) -> list[str]:
    arguments = _tagged_arguments(
        grammar, tool, lambda key: _text(f"<parameter={key}>\n"), "</parameter>", _NEWLINE, "\n"
    )
    ending = grammar.markup("</function>\n</tool_call>")
    return [grammar.markup("<tool_call>"), _text(f"\n<function={name}>\n"), arguments, ending]


def _glm(grammar: _Grammar, name: str, tool: Schema) -> list[str]:
    newline = f"{_NEWLINE}?"  # GLM 4.5 writes one after each tag, and later ones do not

    def start(key: str) -> str:
        tags = map(grammar.markup, ("<arg_key>", "</arg_key>", "<arg_value>"))
        return "{} {key} {} {newline} {}".format(*tags, key=_text(key), newline=newline)

    arguments = _tagged_arguments(grammar, tool, start, "</arg_value>", newline)
    return [grammar.markup("<tool_call>"), _text(name), newline, arguments, grammar.markup("</tool_call>")]


def _llama3(grammar: _Grammar, name: str, tool: Schema) -> list[str]:
    return [_text(f'{{"name": {_text(name)}, "parameters": '), _json_arguments(grammar, tool), _text("}")]


def _gemma4(grammar: _Grammar, name: str, tool: Schema) -> list[str]:
    members = _GemmaValues(grammar, parameters_of(tool)).members(parameters_of(tool))
    return [grammar.markup("<|tool_call>"), _text(f"call:{name}{{"), members, grammar.markup("}<tool_call|>")]


def _gpt_oss(grammar: _Grammar, name: str, tool: Schema) -> list[str]:
    header = [grammar.markup("<|channel|>commentary"), _text(f" to=functions.{name}")]
    return [*header, grammar.markup(" <|constrain|>json<|message|>"), _json_arguments(grammar, tool)]


# How each format writes a call, and what it puts between two. None means that a reply has only one.
_WRITERS: dict[str, tuple[Callable[[_Grammar, str, Schema], list[str]], str | None]] = {
    formats.HERMES.name: (_hermes, _NEWLINE),
    formats.QWEN_XML.name: (_qwen_xml, _NEWLINE),
    formats.GLM.name: (_glm, f"{_NEWLINE}?"),
    formats.LLAMA3.name: (_llama3, None),
    formats.GEMMA4.name: (_gemma4, ""),
    formats.GPT_OSS.name: (_gpt_oss, None),
}


def call_grammar(
    response_format: ResponseFormat,
    added_tokens: dict[str, int],
    tools: list[Schema],
    is_parallel: bool,
    answer_schema: Schema | None = None,
) -> str:
    """Returns the grammar of a call of one of the tools, or of several if `is_parallel`.

    With `answer_schema`, the model may also answer with JSON of that schema.
    """
    if len(json.dumps(tools)) > MAX_GRAMMAR_LENGTH:
        raise InvalidRequest(_TOO_LARGE)
    names: list[Any] = [function_of(tool).get("name") for tool in tools]
    if not all(name and isinstance(name, str) for name in names):
        raise InvalidRequest("tool_choice needs each tool to have a function with a name")
    grammar = _Grammar(added_tokens)
    write_call, separator = _WRITERS[response_format.name]
    try:
        calls = [" ".join(write_call(grammar, name, tool)) for name, tool in zip(names, tools, strict=True)]
    except RecursionError:
        raise InvalidRequest("tool_choice cannot follow a tool's references, since they go too deep") from None
    call = grammar.rule(" | ".join(calls))
    start = f"{call} ({separator} {call})*" if is_parallel and separator is not None else call
    if answer_schema is not None:
        text = next((region.open for region in response_format.regions if region.kind == "text"), "")
        answer = grammar.rule(f"%json {json.dumps({'x-guidance': _AS_TEMPLATES_WRITE} | answer_schema)}")
        start += f" | {grammar.markup(text)} {answer}"
    return "\n".join(f"{name}: {body}" for name, body in ({"start": start} | grammar.rules).items())
