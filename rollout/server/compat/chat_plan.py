"""Decides how a chat's replies are sampled and parsed, from its tools and its model's format."""

import functools
import json
import logging

import msgspec

from rollout.frontend.call_grammars import call_grammar
from rollout.frontend.response_formats import ResponseFormat
from rollout.frontend.response_parser import ResponseParser, open_region, supported
from rollout.frontend.tokenizer import Tokenizer
from rollout.frontend.tool_calls import CallReader, function_of
from rollout.protocol.errors import InvalidRequest
from rollout.protocol.sampling_params import SamplingParams
from rollout.server.compat.chat_request import ChatRequest, NamedTool

log = logging.getLogger("rollout")

_GENERATION_PROMPT_TOKENS = 64  # more than any template needs to start the model's turn


def _format_to_parse(tokenizer: Tokenizer, request: ChatRequest) -> ResponseFormat:
    response_format = tokenizer.response_format(request.tools)
    if request.tool_choice == "none":
        response_format = response_format.without("call")
    elif request.tools and not response_format.call:
        _warn_of_unparsed_calls()
    if not request.separate_reasoning:
        response_format = response_format.without("reasoning")
    return supported(response_format, 'Upgrade it, or get the calls as text with tool_choice="none"')


@functools.cache
def _warn_of_unparsed_calls() -> None:
    log.warning("Tool calls stay in a reply's content, since this model's chat template has no known form for them")


def _with_tool_choice(tokenizer: Tokenizer, request: ChatRequest, response_format: ResponseFormat) -> SamplingParams:
    """Returns the request's parameters, with a grammar if a call is forced or must be allowed beside a JSON answer."""
    params = request.params
    choice = request.tool_choice
    is_forced = choice not in ("auto", "none")
    if is_forced and not request.tools:
        raise InvalidRequest("tool_choice needs tools")
    if is_forced and not response_format.call:
        raise InvalidRequest("tool_choice cannot force a call: this model's chat template has no known form for one")
    if response_format.call and (params.regex is not None or params.grammar is not None):
        raise InvalidRequest('tool_choice must be "none" with a regex or a grammar, which leaves no room for a call')
    if not response_format.call:
        return params
    if not is_forced and params.json_schema is None:
        # Unless the engine knows of the tools, a spent thinking budget forces gpt-oss to answer in text.
        return params if params.thinking_budget is None else msgspec.structs.replace(params, tools=request.tools)

    tools = request.tools
    if isinstance(choice, NamedTool):
        tools = [tool for tool in tools if function_of(tool).get("name") == choice.name]
        if not tools:
            raise InvalidRequest(f"tool_choice names {choice.name!r:.80}, which is not among the tools")
    is_parallel = request.parallel_tool_calls and not isinstance(choice, NamedTool)
    answer_schema = None if is_forced else json.loads(str(params.json_schema))
    grammar = call_grammar(response_format, tokenizer.added_tokens, tools, is_parallel, answer_schema)
    return msgspec.structs.replace(params, grammar=grammar, json_schema=None)


def plan_chat(
    tokenizer: Tokenizer, request: ChatRequest, prompt_ids: list[int]
) -> tuple[SamplingParams, list[ResponseParser]]:
    """Returns the parameters to sample with, and a parser for each sample. It blocks, so it runs in a thread."""
    response_format = _format_to_parse(tokenizer, request)
    params = _with_tool_choice(tokenizer, request, response_format)
    if _has_special_markup(tokenizer, response_format):
        params = msgspec.structs.replace(params, skip_special_tokens=None)
    elif params.skip_special_tokens is None and not request.tools:  # with tools, a call's tags may be special tokens
        params = msgspec.structs.replace(params, skip_special_tokens=True)

    is_prefilled = request.template_variables.get("continue_final_message")
    turn_ids = prompt_ids if is_prefilled else prompt_ids[-_GENERATION_PROMPT_TOKENS:]
    region = open_region(response_format, tokenizer.vocabulary.decode(turn_ids))
    calls = CallReader(response_format, request.tools)
    return params, [ResponseParser(response_format, calls, region) for _ in range(params.n)]


def _has_special_markup(tokenizer: Tokenizer, response_format: ResponseFormat) -> bool:
    """Tells whether the parser must see special tokens."""
    vocabulary = tokenizer.vocabulary
    markup = "".join(region.open + (region.close or "") for region in response_format.regions)
    return any(text in markup and token in vocabulary.special_ids for text, token in tokenizer.added_tokens.items())
