"""Tool calls and reasoning through the official client, from a model that recites a reply in Qwen3's template."""

import json
import re
from types import SimpleNamespace

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion
from support import ROOT, saved, serving
from support.chat_models import chat_tokenizer
from support.word_models import reciting_model

# The second call is a single token, since the model can recite no token twice.
REPLY = (
    *("<think>", "\nTwo", " sums\n", "</think>", "\n\nAdding", " now.\n"),
    *("<tool_call>", '\n{"name": "add", ', '"arguments": {"a": 3, "b": 4}}\n', "</tool_call>"),
    '\n<tool_call>\n{"name": "add", "arguments": {"a": 5, "b": 6}}\n</tool_call>',
)
SUMS = [{"a": 3, "b": 4}, {"a": 5, "b": 6}]
ASK = [{"role": "user", "content": "Add them"}]


class Sum(pydantic.BaseModel):
    a: int = pydantic.Field(ge=0, le=99)
    b: int = pydantic.Field(ge=0, le=99)


class Switch(pydantic.BaseModel):
    is_on: bool


TOOLS = [openai.pydantic_function_tool(Sum, name="add"), openai.pydantic_function_tool(Switch, name="switch")]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    tokenizer = chat_tokenizer("qwen3", REPLY)
    chain = [*tokenizer.encode("\n"), *tokenizer.convert_tokens_to_ids(list(REPLY)), tokenizer.eos_token_id]
    model = reciting_model(chain, vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    folder = saved(tokenizer, saved(model, tmp_path_factory.mktemp("caller")))
    with (
        serving(folder, "--device", "cpu") as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, timeout=60) as api,
    ):
        yield SimpleNamespace(chats=api.chat.completions, tokenizer=tokenizer, url=server.url)


def chat(served, extra=None, **fields):
    """Returns a whole answer, once the client has gathered the same choices from a stream."""
    fields = {"model": "default", "messages": ASK, "tools": TOOLS, "seed": 0, "max_tokens": 900} | fields
    fields["extra_body"] = {"return_token_ids": True} | (extra or {})
    whole = served.chats.create(**fields)
    ChatCompletion.model_validate(whole.to_dict())
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in served.chats.create(**fields, stream=True):
        state.handle_chunk(chunk)
    assert list(map(summary, state.current_completion_snapshot.choices)) == list(map(summary, whole.choices))
    return whole


def summary(choice):
    message = choice.message
    calls = [json.loads(call.function.arguments) for call in message.tool_calls or ()]
    return getattr(message, "reasoning_content", None), message.content or None, calls, choice.finish_reason


def test_a_reply_is_parsed_and_goes_back_into_the_template_as_it_was_written(served):
    answer = chat(served, n=2)
    assert list(map(summary, answer.choices)) == [("Two sums", "Adding now.", SUMS, "tool_calls")] * 2
    assert len({call.id for choice in answer.choices for call in choice.message.tool_calls}) == 4
    message = answer.choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "7"} for call in message.tool_calls]
    again = chat(served, messages=[*ASK, message, *results])
    drawn = served.tokenizer.decode(answer.prompt_token_ids + answer.choices[0].token_ids)
    assert served.tokenizer.decode(again.prompt_token_ids).startswith(drawn)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"parallel_tool_calls": False}, ("Two sums", "Adding now.", SUMS[:1], "tool_calls")),
        ({"stop": "</tool_call>"}, ("Two sums", "Adding now.", SUMS[:1], "tool_calls")),
        ({"tool_choice": "none"}, ("Two sums", "".join(REPLY[4:]).lstrip(), [], "stop")),
        ({"tools": openai.omit}, ("Two sums", "".join(REPLY[4:]).lstrip(), [], "stop")),
        ({"max_tokens": 2}, ("Two", None, [], "length")),
        ({"max_tokens": 8}, ("Two sums", "".join(REPLY[4:8]).lstrip(), [], "length")),
        ({"max_tokens": 10}, ("Two sums", "Adding now.", SUMS[:1], "length")),
        ({"extra": {"include_reasoning": False}}, (None, "Adding now.", SUMS, "tool_calls")),
        ({"extra": {"separate_reasoning": False}}, (None, "".join(REPLY[:6]).rstrip(), SUMS, "tool_calls")),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_the_fields_that_shape_a_reply(served, fields, expected):
    assert summary(chat(served, **fields).choices[0]) == expected


def test_the_manual_s_loop_answers_the_calls(served):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tool-calls.md").read_text(), re.DOTALL)
    names = {}
    exec(code.replace("http://127.0.0.1:30000", served.url), names)
    assert [message["content"] for message in names["messages"][2:4]] == ["7", "11"]


def test_reasoning_that_the_prompt_has_opened_goes_on(served):
    messages = [*ASK, {"role": "assistant", "content": f"<think>{'So. ' * 50}\nTwo"}]
    answer = chat(served, {"continue_final_message": True}, messages=messages)
    assert summary(answer.choices[0]) == (" sums", "Adding now.", SUMS, "tool_calls")


@pytest.mark.parametrize("thinks", [True, False])
def test_a_call_is_forced_after_any_reasoning(served, thinks):
    extra = {"chat_template_kwargs": {"enable_thinking": thinks}}
    named = {"type": "function", "function": {"name": "switch"}}
    for choice in chat(served, extra, n=4, tool_choice=named).choices:
        reasoning, content, (arguments,), finish_reason = summary(choice)
        assert (reasoning, content, finish_reason) == ("Two sums" if thinks else None, None, "tool_calls")
        assert choice.message.tool_calls[0].function.name == "switch" and Switch.model_validate(arguments)
    fields = {"tool_choice": "required", "parallel_tool_calls": False, "n": 8, "seed": 0, "extra_body": extra}
    answer = served.chats.parse(model="default", messages=ASK, tools=TOOLS, **fields)
    calls = [call for choice in answer.choices for call in choice.message.tool_calls]
    assert len(calls) == 8 and {type(call.function.parsed_arguments) for call in calls} == {Sum, Switch}


def test_a_response_format_leaves_the_model_free_to_call(served):
    fields = {"response_format": Switch, "n": 16, "seed": 0, "temperature": 1000, "parallel_tool_calls": False}
    extra = {"chat_template_kwargs": {"enable_thinking": False}}
    answer = served.chats.parse(model="default", messages=ASK, tools=TOOLS, extra_body=extra, **fields)
    kinds = {(choice.finish_reason, type(choice.message.parsed)) for choice in answer.choices}
    assert kinds == {("stop", Switch), ("tool_calls", type(None))}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [], "tool_choice": "required"}, "needs tools"),
        ({"tool_choice": {"type": "function", "function": {"name": "sub"}}}, "'sub'"),
        ({"tools": [{"type": "function"}], "tool_choice": "required"}, "name"),
        (
            {"tools": [{"name": "a", "parameters": {"properties": {"b": {"type": 3}}}}], "tool_choice": "required"},
            "type",
        ),
        ({"tools": [{"name": "a", "description": "a" * 2**18}], "tool_choice": "required"}, "characters"),
        ({"tool_choice": "any"}, "any"),
        ({"extra": {"structured_outputs": {"regex": "a+"}}}, "none"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tool_choice_that_cannot_be_met_is_refused(served, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as refused:
        chat(served, **fields)
    assert refused.value.param in ("tool_choice", "grammar")
