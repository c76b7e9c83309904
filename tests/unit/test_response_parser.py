"""Replies are parsed back into the messages that real chat templates have written them from, however they are cut."""

import contextlib
import itertools
import json
import random

import jsonschema
import llguidance
import llguidance.hf
import pytest
from support.chat_models import chat_tokenizer, family_of

from rollout import InvalidRequest, Sample
from rollout.frontend import response_parser
from rollout.frontend.call_grammars import call_grammar
from rollout.frontend.chat_template import render_chat
from rollout.frontend.response_formats import response_format
from rollout.frontend.response_parser import ParsedMessage, ResponseParser, open_region, supported
from rollout.frontend.tool_calls import CallReader, ToolCall, can_parse
from trainer_bridge import episodes
from trainer_bridge.episodes import Episode

needs_parser = pytest.mark.skipif(not can_parse(), reason="needs a newer transformers")

ONE_OF_EACH = ["qwen3", "qwen3_5_think", "llama3_1", "gptoss", "gemma4_v10", "glm4moe"]
TEMPLATES = [*ONE_OF_EACH, "qwen2_5", "qwen3_thinking_2507", "qwen3_coder", "llama3_2", "gemma4", "glm4_7", "glm5_3"]
PROPERTIES = {
    "code": {"type": "string"},
    "zip": {"type": "string", "enum": ["75001", "10115"]},
    "dry-run": {"type": "boolean"},
    "limit": {"anyOf": [{"type": "integer", "minimum": 0, "maximum": 99}, {"type": "null"}]},
    "where": {"$ref": "#/$defs/Place"},
}
PLACE = {"type": "object", "properties": {"lines": {"type": "array", "items": {"type": "integer"}}}}
RUN = {
    "type": "object",
    "properties": {name: schema | {"description": name} for name, schema in PROPERTIES.items()},
    "required": ["zip", "where"],
    "$defs": {"Place": PLACE | {"additionalProperties": False}},
}
SCHEMAS = {"run": RUN, "wait": {"type": "object", "properties": {}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": name, "parameters": schema}}
    for name, schema in SCHEMAS.items()
]
ARGUMENTS = {"code": '  if a < b:\n\tsay("世", {k: 1})\n', "zip": "75001", "dry-run": False, "limit": 3}
CALLS = [ToolCall("run", ARGUMENTS | {"where": {"lines": [1, 2]}}), ToolCall("wait", {})]
ASK = [{"role": "user", "content": "Write <think> and"}]


def parse(template, parts, prompt="", finish_reason="stop", tools=TOOLS):
    found = response_format(chat_tokenizer(template), tools)
    parser = ResponseParser(found, CallReader(found, tools or []), open_region(found, prompt))
    parts = [parts] if isinstance(parts, str) else parts
    events = [event for part in parts[:-1] for event in parser.feed(part)]
    return ParsedMessage.of(events + parser.feed(parts[-1], finish_reason))


def message_for(template, with_calls):
    """As much of a message as the template can show."""
    reasons = not template.startswith(("llama", "qwen2", "qwen3_coder"))
    calls = CALLS[: 1 if template.startswith(("llama", "gptoss")) else 2] if with_calls else []
    has_text = not calls or template.startswith(("qwen", "glm"))
    return ParsedMessage("Let me\n\nsee" if reasons else "", "It is  so." if has_text else "", calls)


def written(template, message):
    """The prompt, and the reply that the template would have the model write after it, without its EOS."""
    tokenizer, options = chat_tokenizer(template), {"tools": TOOLS, "enable_thinking": True}
    prompt = render_chat(tokenizer, ASK, **options)
    whole = render_chat(tokenizer, [*ASK, message.to_dict()], **options, continue_final_message=False)
    assert whole.startswith(prompt)
    reply = whole.removeprefix(prompt)
    for ending in (*family_of(template).eos.split(), "<|assistant|>"):
        reply = reply.partition(ending)[0]
    return prompt, reply.removesuffix("<|end|><|start|>assistant")


@needs_parser
@pytest.mark.parametrize("template", TEMPLATES)
def test_a_message_survives_its_template(template):
    for with_calls in (True, False):
        message = message_for(template, with_calls)
        prompt, reply = written(template, message)
        if template in ("gemma4", "gptoss") and not with_calls:  # they drop the reasoning of an answer
            message.reasoning = ""
        assert parse(template, reply, prompt) == message == parse(template, list(reply), prompt)


@needs_parser
@pytest.mark.parametrize(
    ("template", "reply", "expected"),
    [
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary<|message|>Go to=it<|end|>"
            "<|start|>assistant<|channel|>commentary to=functions.wait <|constrain|>json<|message|>{}",
            ParsedMessage("Hm", "Go to=it", CALLS[1:]),
        ),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Yes",
            ParsedMessage("Hm", "Yes", []),
        ),
        ("gemma4", "<|channel>thought\nHm\n<channel|>Yes", ParsedMessage("Hm", "Yes", [])),
        (
            "llama3_1",
            '<|python_tag|>{"type": "function", "name": "run", "parameters": {"limit": "3"}}',
            ParsedMessage("", "", [ToolCall("run", {"limit": 3})]),
        ),
        ("qwen3", 'A\n<tool_call>{"name": "wait"}</tool_call>\nB', ParsedMessage("", "A\nB", CALLS[1:])),
        ("qwen3", '<think>\n<tool_call>{"name": "a"}', ParsedMessage('<tool_call>{"name": "a"}', "", [])),
        ("qwen2_5", "<think>As asked</think> 7", ParsedMessage("", "<think>As asked</think> 7", [])),
    ],
)
def test_what_models_write_but_templates_do_not(template, reply, expected):
    assert parse(template, reply) == expected


@needs_parser
@pytest.mark.parametrize(
    ("template", "reply"),
    [
        ("qwen3", "\n  Only text, a < b, <tool\n\n"),
        *(
            ("qwen3", f"So:\n<tool_call>\n{call}\n</tool_call>\nDone")
            for call in (
                '{"name": "run", "arguments": {"a": }}',
                '["run"]',
                '{"arguments": {}}',
                '{"name": 3, "arguments": {}}',
                '{"name": "run", "arguments": [1]}',
                '{"name": "run", "arguments": {"a": NaN}}',
                '{"name": "run", "arguments": {"a": "\\ud800"}}',
                f'{{"name": "run", "arguments": {{"a": {"[" * 70}{"]" * 70}}}}}',
                "[" * 5000,
                "",
            )
        ),
        ("qwen3_coder", "<tool_call>\n<function=run>\n<parameter=code>\nx\n</function>\n</tool_call>"),
        ("qwen3_coder", "<tool_call>\n<function=run>\nlimit=3\n</function>\n</tool_call>"),
        ("qwen3_coder", "<tool_call>\n<function=run>\n</function>\n<function=wait>\n</function>\n</tool_call>"),
        ("glm4moe", "<tool_call>run\n<arg_key>code</arg_key>\nx</tool_call>"),
        ("glm4moe", '<tool_call>{"name": "run"}</tool_call>'),
        ("llama3_1", '{"name": "Ada", "age": 36}'),
        ("llama3_1", '{"name": "run", "parameters": {}} is how to call it'),
        ("gemma4", '<|tool_call>call:run{code:<|"|>x}<tool_call|>'),
        ("gptoss", '<|channel|>commentary to=functions.run <|constrain|>json<|message|>{"code'),
    ],
    ids=lambda value: value[:60],
)
def test_text_and_malformed_calls_stay_exactly_as_they_were_written(template, reply):
    assert parse(template, reply) == ParsedMessage("", reply, [])


@needs_parser
def test_a_call_without_its_closing_tag_counts_only_if_the_sample_has_stopped():
    reply = "<tool_call>run<arg_key>limit</arg_key><arg_value>3</arg_value>"
    assert parse("glm4moe", reply).tool_calls == [ToolCall("run", {"limit": 3})]
    assert parse("glm4moe", reply, finish_reason="length") == ParsedMessage("", reply, [])
    assert parse("glm4moe", reply, tools=None) == ParsedMessage("", reply, [])


@needs_parser
@pytest.mark.parametrize("template", ONE_OF_EACH)
def test_streamed_parsing_equals_whole_parsing_at_any_cut(template):
    rng = random.Random(0)
    prompt, reply = written(template, message_for(template, with_calls=True))
    found = response_format(chat_tokenizer(template), TOOLS)
    marks = [*found.dropped, *(mark for region in found.regions for mark in (region.open, region.close or "}"))]
    pieces = [*marks, *(mark[: rng.randrange(len(mark))] for mark in marks), "\n", " ", "a", reply]
    whole = parse(template, reply, prompt)
    assert all(parse(template, [reply[:cut], reply[cut:]], prompt) == whole for cut in range(len(reply)))
    calls = 0
    for _ in range(150):
        at = rng.choice([0, len(reply), rng.randrange(len(reply))])
        text = reply[:at] + "".join(rng.choices(pieces, k=rng.randrange(6))) + reply[at + rng.choice([0, 1, 999]) :]
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 5, 60])))
        parts = [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]
        finish_reason = rng.choice(["stop", "length"])
        whole = parse(template, text, prompt, finish_reason)
        assert parse(template, parts, prompt, finish_reason) == whole, parts
        calls += bool(whole.tool_calls)
    assert 10 < calls < 140


@needs_parser
@pytest.mark.parametrize("template", ONE_OF_EACH)
def test_whatever_the_grammar_allows_is_parsed_as_calls_that_fit_their_schemas(template):
    rng, tokenizer = random.Random(0), chat_tokenizer(template)
    vocabulary = llguidance.hf.from_tokenizer(tokenizer)
    found, tags = response_format(tokenizer, TOOLS), tokenizer.get_added_vocab()
    # A string in Qwen's tags is all but endless unless the draw is helped.
    closing = tokenizer.encode("</parameter>")
    seen = []
    for is_parallel in [False, True] * 10:
        matcher = llguidance.LLMatcher(vocabulary, call_grammar(found, tags, TOOLS, is_parallel))
        ids = []
        while not matcher.is_stopped() and not (matcher.is_accepting() and rng.random() < 0.5):
            allowed = [id for id, bias in enumerate(matcher.compute_logit_bias()) if bias]
            drawn = [rng.choice([id for id in allowed if id != tokenizer.eos_token_id])]
            if template == "qwen3_5_think" and matcher.validate_tokens(closing) == len(closing) and rng.random() < 0.2:
                drawn = closing
            assert matcher.consume_tokens(drawn)
            ids += drawn
        assert not matcher.is_error(), matcher.get_error()
        message = parse(template, tokenizer.decode(ids))
        assert not message.content and (is_parallel or len(message.tool_calls) == 1)
        for call in message.tool_calls:
            jsonschema.validate(call.arguments, SCHEMAS[call.name] | {"additionalProperties": False})
        seen += message.tool_calls
    assert {name for call in seen for name in (call.name, *call.arguments)} == {*SCHEMAS, *PROPERTIES}


@pytest.mark.parametrize("template", [name for name in TEMPLATES if name != "gptoss"])
def test_the_grammar_allows_calls_as_the_template_writes_them(template):
    tokenizer = chat_tokenizer(template)
    calls = [ToolCall("run", {"code": "a\n<b>", "zip": "75001", "where": {"lines": [1, 2]}}), CALLS[1]]
    message = message_for(template, with_calls=True)
    _, reply = written(template, ParsedMessage(message.reasoning, "", calls[: len(message.tool_calls)]))
    found = response_format(tokenizer, TOOLS)
    answer = reply.rpartition(found.reasoning.close)[2] if found.reasoning else reply
    grammar = call_grammar(found, tokenizer.get_added_vocab(), TOOLS, is_parallel=True)
    matcher = llguidance.LLMatcher(llguidance.hf.from_tokenizer(tokenizer), grammar)
    assert matcher.consume_tokens(tokenizer.encode(answer.lstrip())) and matcher.is_accepting()


@needs_parser
@pytest.mark.parametrize("template", ONE_OF_EACH)
def test_any_tools_at_all_give_a_grammar_or_a_refusal_and_never_lose_a_reply(template):
    rng, tokenizer = random.Random(0), chat_tokenizer(template)
    keys = ["type", "properties", "required", "items", "anyOf", "enum", "const", "$ref", "$defs", "code", "limit"]
    leaves = [None, True, 3, "", "object", "array", "string", "#", "#/$defs/code", "#/properties/code", [], {}]

    def anything(depth):
        if not depth or rng.random() < 0.3:
            return rng.choice(leaves)
        values = {key: anything(depth - 1) for key in rng.sample(keys, 3)}
        return values if rng.random() < 0.8 else list(values.values())

    prompt, reply = written(template, message_for(template, with_calls=True))
    for _ in range(200):
        parameters = rng.choice([anything(3), {"properties": {"code": anything(3)}, "$defs": anything(3)}])
        tools = [
            {"function": {"name": "run", "parameters": parameters}},
            *rng.choice([[], [{"function": anything(1)}]]),
        ]
        with contextlib.suppress(InvalidRequest):
            assert call_grammar(response_format(tokenizer, tools), tokenizer.get_added_vocab(), tools, True)
        message = parse(template, reply, prompt, tools=tools)
        assert "75001" in f"{message.content}{message.tool_calls}"


def say(episode, tokenizer, text, eos):
    ids = tokenizer.encode(text + eos)
    per_token = {"logprobs": [-1.0] * len(ids), "weight_versions": [0] * len(ids)}
    start = {"request_id": "", "prompt_index": 0, "seed": 0, "prompt_ids": episode.next_prompt}
    episode.add_sample(Sample(**start, **per_token, token_ids=ids, text=text, finish_reason="stop"))


@needs_parser
@pytest.mark.parametrize("template", TEMPLATES)
def test_an_episode_parses_calls_and_answers_them_as_the_template_does(template):
    tokenizer, message = chat_tokenizer(template), message_for(template, with_calls=True)
    episode = Episode(tokenizer, ASK, tools=TOOLS, enable_thinking=True)
    say(episode, tokenizer, written(template, message)[1], family_of(template).eos.split()[-1])
    assert episode.tool_calls == message.tool_calls and episode.messages[-1]["content"] == message.content
    episode.add_messages([{"role": "tool", "tool_call_id": call.id, "content": "7"} for call in episode.tool_calls])
    expected = render_chat(tokenizer, episode.messages, tools=TOOLS, enable_thinking=True)
    assert tokenizer.decode(episode.next_prompt) == expected


@needs_parser
@pytest.mark.parametrize(
    ("template", "reply", "eos", "expected"),
    [
        ("glm4moe", "7", "<|user|>", "<|user|><|observation|>\n<tool_response>"),
        ("glm4moe", "7", "<|observation|>", "7<|observation|>\n<tool_response>"),
        ("gemma4", "<|tool_call>call:wait{}<tool_call|>", "<turn|>", "<turn|><|tool_response>response:wait"),
        ("llama3_1", '{"name": "wait", "parameters": {}}', "<|eom_id|>", "}<|eom_id|><|start_header_id|>ipython"),
    ],
)
def test_a_tool_s_result_keeps_its_opening_whichever_eos_was_drawn(template, reply, eos, expected):
    tokenizer = chat_tokenizer(template)
    episode = Episode(tokenizer, ASK, tools=TOOLS)
    say(episode, tokenizer, reply, eos)
    episode.add_messages([{"role": "tool", "name": "wait", "content": "8"}])
    assert expected in tokenizer.decode(episode.next_prompt)


def test_an_episode_says_so_if_its_template_s_calls_cannot_be_parsed():
    template = "{{ tools }}{% for message in messages %}{{ message.content }}{% endfor %}"
    episode = Episode(chat_tokenizer("qwen3"), ASK, tools=TOOLS, chat_template=template)
    with pytest.raises(InvalidRequest, match="no known form"):
        _ = episode.tool_calls


def test_an_old_transformers_is_named_when_calls_are_wanted(monkeypatch):
    for module in (response_parser, episodes):
        monkeypatch.setattr(module, "can_parse", lambda: False)
    tokenizer, reply = chat_tokenizer("qwen3"), f"<tool_call>{json.dumps({'name': 'wait'})}</tool_call>"
    episode = Episode(tokenizer, ASK, tools=TOOLS)
    say(episode, tokenizer, reply, "<|im_end|>")
    assert episode.messages[-1]["content"] == reply and not supported(response_format(tokenizer), "").regions
    with pytest.raises(InvalidRequest, match=r"transformers 5\.15 or later"):
        _ = episode.tool_calls
