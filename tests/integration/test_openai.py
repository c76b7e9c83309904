"""OpenAI's routes through the official client, against transformers."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Literal

import openai
import pydantic
import pytest
import requests
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from support import (
    EOS,
    SMOL,
    advance,
    gaps,
    saved,
    serving,
    tiny_model,
    true_distributions,
    wait_until,
)
from transformers import AutoTokenizer

from rollout import InvalidRequest, SamplingParams
from rollout.server.compat.sglang.generate_body import GenerateBody
from trainer_bridge import RolloutClient

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

KEY, NAME = "a-secret-key", "org/policy"
HELLO = [{"role": "user", "content": "Hello"}]
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
TEMPLATE = (
    "{% if tools and not hide %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.arguments.a }}{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}{{ mood }}"
)
IDS = {"return_token_ids": True, "return_weight_versions": True}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokenizer.chat_template, model = TEMPLATE, tiny_model(vocab_size=len(tokenizer))
    folder = saved(tokenizer, saved(model, tmp_path_factory.mktemp("chatty")))
    flags = ["--device", "cpu", "--served-model-name", NAME, "--context-length", 2048, "--weight-version", "start"]
    with (
        serving(folder, *flags, env=os.environ | {"ROLLOUT_API_KEY": KEY}) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0, timeout=30) as api,
        RolloutClient(server.url, api_key=KEY) as native,
    ):
        yield SimpleNamespace(api=api, native=native, model=model, tokenizer=tokenizer, url=server.url)


def complete(served, prompt="Once upon", extra=None, **fields):
    fields = {"model": NAME, "seed": 1, "max_tokens": 8} | fields
    return served.api.completions.create(prompt=prompt, extra_body=IDS | (extra or {}), **fields)


def chat(served, messages=HELLO, extra=None, **fields):
    fields = {"model": NAME, "seed": 1, "max_completion_tokens": 8} | fields
    return served.api.chat.completions.create(messages=messages, extra_body=IDS | (extra or {}), **fields)


def test_models_are_listed_and_found(served):
    (listed,) = served.api.models.list()
    assert (listed.id, listed.max_model_len) == (NAME, 2048) and served.api.models.retrieve(NAME) == listed
    for call in (lambda: served.api.models.retrieve("other"), lambda: chat(served, model="other")):
        with pytest.raises(openai.NotFoundError, match="other"):
            call()


@pytest.mark.parametrize("as_ids", [False, True])
def test_completions_are_prompt_major_with_true_logprobs(served, as_ids):
    texts, tokenizer = ["Once upon", "世界"], served.tokenizer
    ids, extra = tokenizer(texts).input_ids, {"top_k": 5, "return_tokens_as_token_ids": True}
    answer = complete(served, ids if as_ids else texts, extra, n=2, logprobs=2, temperature=0.7)
    Completion.model_validate(answer.to_dict())
    assert [(c.index, c.prompt_token_ids) for c in answer.choices] == [(i, ids[i // 2]) for i in range(4)]
    assert len({choice.text for choice in answer.choices}) == 4
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (sum(map(len, ids)), 32)
    for choice in answer.choices:
        sample = SimpleNamespace(prompt_ids=choice.prompt_token_ids, token_ids=choice.token_ids)
        truth = true_distributions(served.model, sample, SamplingParams(top_k=5, temperature=0.7))
        assert (choice.text, choice.finish_reason) == (tokenizer.decode(choice.token_ids), "length")
        assert choice.logprobs.tokens == [f"token_id:{id}" for id in choice.token_ids]
        assert choice.logprobs.token_logprobs == pytest.approx(truth[range(8), choice.token_ids].tolist(), abs=1e-3)
        for row, id, top in zip(truth, choice.token_ids, choice.logprobs.top_logprobs, strict=True):
            expected = {f"token_id:{i}": row[i].item() for i in (*row.topk(2).indices.tolist(), id)}
            assert top == pytest.approx(expected, abs=1e-3)
        assert choice.weight_versions == [{"version": "start", "start": 0, "end": 8}]


def test_chat_puts_tools_calls_and_variables_into_the_template(served):
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 41}'}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Add"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "42", "tool_call_id": "1"},
    ]
    extra = {"chat_template_kwargs": {"mood": "calm"}}
    answer = chat(served, messages, extra, tools=[TOOL], n=2, logprobs=True, top_logprobs=3)
    ChatCompletion.model_validate(answer.to_dict())
    turns = "<|im_start|>user\nAdd<|im_end|><|im_start|>assistant\n41<|im_end|><|im_start|>tool\n42<|im_end|>"
    assert served.tokenizer.decode(answer.prompt_token_ids) == f"{json.dumps([TOOL])}{turns}<|im_start|>assistant\ncalm"
    for choice in answer.choices:
        entries = choice.logprobs.content
        sample = SimpleNamespace(prompt_ids=answer.prompt_token_ids, token_ids=choice.token_ids)
        sample.logprobs = [entry.logprob for entry in entries]
        assert gaps(served.model, sample).max() < 1e-3 and {len(entry.top_logprobs) for entry in entries} == {3}
        assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    assert (
        chat(served, tools=[TOOL], tool_choice="none").prompt_token_ids == chat(served, tools=[TOOL]).prompt_token_ids
    )
    assert chat(served, [*HELLO, answer.choices[0].message]).choices[0].message.role == "assistant"


def test_a_last_assistant_message_is_continued_only_on_request(served):
    def ending(**extra):
        answer = chat(served, [*HELLO, {"role": "assistant", "content": "Well"}], extra)
        return served.tokenizer.decode(answer.prompt_token_ids).partition("Well")[2]

    assert (ending(), ending(continue_final_message=True)) == ("<|im_end|><|im_start|>assistant\n", "")


def test_streams_add_up_to_the_whole(served):
    whole, chunks = complete(served, n=2, logprobs=0), list(complete(served, n=2, logprobs=0, stream=True))
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text == "".join(choice.logprobs.tokens)
        for name in ("token_logprobs", "text_offset"):
            assert [each for part in parts for each in getattr(part.logprobs, name)] == getattr(choice.logprobs, name)
        assert (parts[0].prompt_token_ids, parts[-1].weight_versions) == (
            choice.prompt_token_ids,
            choice.weight_versions,
        )

    whole, (*chunks, last) = chat(served), chat(served, stream=True, stream_options={"include_usage": True})
    parts = [ChatCompletionChunk.model_validate(chunk.to_dict()).choices[0] for chunk in chunks]
    assert "".join(part.delta.content for part in parts) == whole.choices[0].message.content
    assert [id for part in parts for id in part.token_ids] == whole.choices[0].token_ids
    assert (parts[0].delta.role, parts[-1].finish_reason, last.usage) == ("assistant", "length", whole.usage)
    with served.api.chat.completions.stream(model=NAME, messages=HELLO, seed=1, max_tokens=8, n=2) as stream:
        assert {event.chunk.choices[0].index for event in stream if event.type == "chunk"} == {0, 1}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("keep", [False, True])
def test_a_stop_is_left_out_of_the_text_unless_asked_for(served, keep, stream):
    def stopped(stop=None, **extra):
        answer = complete(served, extra=extra | {"include_stop_str_in_output": keep}, stop=stop, stream=stream)
        parts = [chunk.choices[0] for chunk in (answer if stream else [answer])]
        return "".join(part.text for part in parts), parts[-1].finish_reason, parts[-1].stop_reason

    whole = complete(served).choices[0]
    stop, token = whole.text[12:19], whole.token_ids[3]
    assert stopped([stop]) == (whole.text[: 19 if keep else 12], "stop", stop)
    assert stopped(stop_token_ids=[token]) == (served.tokenizer.decode(whole.token_ids[: 3 + keep]), "stop", token)


def test_sglang_s_route_trims_its_stop_too_and_its_ignore_eos_turns_off_stop_tokens(served):
    def generate(**more):
        body = {"text": "Once upon", "sampling_params": {"max_new_tokens": 8, "sampling_seed": 1} | more}
        headers = {"Authorization": f"Bearer {KEY}"}
        return requests.post(f"{served.url}/generate", json=body, headers=headers, timeout=30).json()

    ids = generate()["output_ids"]
    assert generate(stop_token_ids=[ids[3]])["text"] == served.tokenizer.decode(ids[:3])
    assert generate(stop_token_ids=[ids[3]], no_stop_trim=True)["text"] == served.tokenizer.decode(ids[:4])
    assert generate(stop_token_ids=[ids[3]], ignore_eos=True)["output_ids"] == ids


@pytest.mark.parametrize("fields", [{"skip_special_tokens": False}, {"sampling_params": {"add_special_tokens": False}}])
def test_sglang_s_route_does_not_ignore_a_misplaced_field_that_is_false(fields):
    with pytest.raises(InvalidRequest, match="special_tokens"):
        GenerateBody.fields_to_convert({"text": "Once"} | fields)


def test_special_tokens_show_on_request_and_versions_follow_syncs(served):
    model = tiny_model(vocab_size=len(served.tokenizer))
    model.model.embed_tokens.weight.data[EOS] *= 50  # after EOS, more of it
    with ThreadPoolExecutor(1) as pool:
        slowly = {"ignore_eos": True, "repetition_penalty": 1.01}  # no guesses, which would race to the context limit
        running = pool.submit(complete, served, max_tokens=None, extra=slowly)
        advance(served.native, 3)
        served.native.pause()
        served.native.update_weights(model, version=7)
        served.native.resume()
        advance(served.native, 3)
        served.native.abort()
        served.native.update_weights(model, version=8)
        (choice,) = running.result().choices
    try:
        first, second = choice.weight_versions
        assert (choice.finish_reason, first["version"], second["version"]) == ("abort", "start", "7")
        assert (first["start"], first["end"], second["end"]) == (0, second["start"], len(choice.token_ids))
        shown = {"skip_special_tokens": False, "include_stop_str_in_output": True}
        assert complete(served, [EOS], shown).choices[0].text == "<|im_end|>"
        assert complete(served, [EOS]).choices[0].text == ""
        (twice,) = complete(served, [EOS], {"ignore_eos": True}, stop="<|im_end|><|im").choices
        assert (twice.text, twice.token_ids, twice.stop_reason) == ("", [EOS, EOS], "<|im_end|><|im")
    finally:
        served.native.update_weights(served.model)


def test_leaving_a_stream_frees_its_samples(served):
    before = served.native.status().generated_tokens
    with complete(served, max_tokens=None, n=8, stream=True, extra={"ignore_eos": True}) as stream:
        next(stream)
    wait_until(lambda: not served.native.status().running)
    assert served.native.status().generated_tokens - before < 8 * 2000


def prompt_distributions(served, prompt_ids):
    return true_distributions(served.model, SimpleNamespace(prompt_ids=prompt_ids[:1], token_ids=prompt_ids[1:]))


@pytest.mark.parametrize("max_tokens", [0, 3])
@pytest.mark.parametrize("as_ids", [False, True])
def test_echo_puts_the_prompt_and_its_logprobs_first(served, max_tokens, as_ids):
    text = "Once upon a time there was"
    prompt_ids = served.tokenizer.encode(text)
    fields = {"prompt": prompt_ids if as_ids else text, "echo": True, "logprobs": 2, "max_tokens": max_tokens}
    answer = complete(served, **fields, n=2, temperature=0.5)
    truth = prompt_distributions(served, prompt_ids)
    assert answer.usage.completion_tokens == 2 * max_tokens
    for choice in answer.choices:
        none, *logprobs = choice.logprobs.token_logprobs[: len(prompt_ids)]
        assert none is None and logprobs == pytest.approx(truth[range(len(truth)), prompt_ids[1:]].tolist(), abs=1e-3)
        assert choice.text == "".join(choice.logprobs.tokens) == text + served.tokenizer.decode(choice.token_ids)
        none, top, *_ = choice.logprobs.top_logprobs
        assert none is None and list(top.values())[:2] == pytest.approx(truth[0].topk(2).values.tolist(), abs=1e-3)
        assert (len(choice.token_ids), choice.finish_reason) == (max_tokens, "length")
    chunks = [chunk.choices[0] for chunk in complete(served, **fields, temperature=0.5, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == answer.choices[0].text
    streamed = [logprob for chunk in chunks for logprob in chunk.logprobs.token_logprobs]
    assert streamed == answer.choices[0].logprobs.token_logprobs


@pytest.mark.parametrize("count", [0, 3])
def test_prompt_logprobs_have_each_token_and_the_likeliest_as_in_vllm(served, count):
    extra = {"prompt_logprobs": count}
    for answer in (complete(served, n=2, extra=extra).choices[1], chat(served, extra=extra)):
        truth = prompt_distributions(served, answer.prompt_token_ids)
        assert answer.prompt_logprobs[0] is None
        for token, entry, row in zip(answer.prompt_token_ids[1:], answer.prompt_logprobs[1:], truth, strict=True):
            ranks = {token: None} | {id: rank for rank, id in enumerate(row.topk(count).indices.tolist(), 1)}
            assert {int(id): each["rank"] for id, each in entry.items()} == ranks
            assert [each["logprob"] for each in entry.values()] == pytest.approx(row[list(ranks)].tolist(), abs=1e-3)


class Verdict(pydantic.BaseModel, extra="forbid"):
    is_right: bool
    grade: Literal["A", "B"]


def test_the_official_client_parses_a_constrained_answer(served):
    answer = served.api.chat.completions.parse(model=NAME, messages=HELLO, response_format=Verdict, seed=0)
    assert isinstance(answer.choices[0].message.parsed, Verdict)
    chunks = complete(served, extra={"structured_outputs": {"choice": ["a.b", "c"]}}, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) in ("a.b", "c")


def test_both_dialects_give_what_the_native_api_does_under_constraints_and_penalties(served):
    shared = {"regex": "[a-z ]{30}", "presence_penalty": 1, "frequency_penalty": 0.5, "logit_bias": {"260": 9}}
    params = SamplingParams(**shared, max_tokens=40, min_tokens=3, seed=1, return_entropy=True)
    (native,) = served.native.generate(["Once upon"], params)
    (choice,) = complete(served, max_tokens=40, extra=shared | {"min_tokens": 3, "return_entropy": True}).choices
    assert (choice.token_ids, choice.entropy, choice.loss_mask) == (native.token_ids, native.entropy, native.loss_mask)
    sampling = shared | {"min_new_tokens": 3, "sampling_seed": 1}
    body = {"text": "Once upon", "sampling_params": sampling, "return_entropy": True}
    meta = requests.post(f"{served.url}/generate", json=body, headers={"Authorization": f"Bearer {KEY}"}).json()
    assert meta["text"] == native.text and len(native.text) == 30
    assert meta["meta_info"]["output_token_entropy"] == native.entropy
    assert meta["meta_info"]["output_token_loss_mask"] == native.loss_mask


def test_neutral_values_and_nulls_are_accepted(served):
    fields = {"frequency_penalty": 0.0, "logit_bias": {}, "stop": None, "top_p": None, "user": "me", "logprobs": None}
    assert complete(served, **fields, best_of=1, echo=False).choices == complete(served).choices


def test_what_sglang_s_router_adds_changes_nothing(served):
    added = {"no_stop_trim": False, "ignore_eos": False, "skip_special_tokens": True, "return_hidden_states": False}
    assert complete(served, extra=added | {"echo": False}).choices == complete(served).choices
    added |= {"continue_final_message": False, "separate_reasoning": True, "stream_reasoning": True}
    assert chat(served, extra=added).choices == chat(served).choices
    assert chat(served, seed=None, extra={"sampling_seed": 1}).choices == chat(served).choices


def test_types_are_coerced_and_unknown_fields_that_ask_for_nothing_are_accepted(served):
    loose = {"seed": "1", "max_tokens": 8.0, "temperature": "0.5", "logprobs": True, "presence_penalty": "0"}
    extra = {"ignore_eos": 0, "cache_salt": "v3", "return_new_thing": False, "new_list": [], "max_new_thing": None}
    assert complete(served, extra=extra, **loose).choices == complete(served, temperature=0.5, logprobs=1).choices


@pytest.mark.parametrize(
    ("call", "fields", "param"),
    [
        (complete, {"frequency_penalty": 2.5}, "frequency_penalty"),
        (complete, {"logit_bias": {"5": 101}}, "logit_bias"),
        (chat, {"extra": {"echo": True}}, "echo"),
        (complete, {"extra": {"prompt_logprobs": 1}, "stream": True}, "prompt_logprobs"),
        (complete, {"temperature": -1, "stream": True}, "temperature"),
        (complete, {"top_p": "high"}, "top_p"),
        (complete, {"n": 0}, "n"),
        (complete, {"max_tokens": 0}, "max_tokens"),
        (complete, {"seed": 2**70}, "seed"),
        (complete, {"logprobs": 1000}, "logprobs"),
        (complete, {"stop": [""]}, "stop"),
        (complete, {"max_tokens": 1.5}, "max_tokens"),
        (complete, {"temperature": "nan"}, "temperature"),
        (complete, {"extra": {"temprature": 0}}, "temprature"),
        (complete, {"extra": {"skip_special_token": False}}, "skip_special_token"),
        (chat, {"extra": {"enable_thinking": False}}, "enable_thinking"),
        (complete, {"extra": {"guided_regex": "a+"}}, "guided_regex"),
        *((complete, {"prompt": bad}, "prompt") for bad in ("", [], [[]], [10**6], ["a", 1], [5] * 2048, None, 3)),
        (chat, {"response_format": {"type": "json_schema"}}, "response_format"),
        (complete, {"extra": {"structured_outputs": {"structural_tag": "a"}}}, "structured_outputs"),
        (chat, {"tools": [TOOL], "tool_choice": "required"}, "tool_choice"),
        (chat, {"top_logprobs": 2}, "top_logprobs"),
        (chat, {"messages": []}, "messages"),
        (chat, {"messages": [{"role": "nobody", "content": "a"}]}, "messages"),
        (chat, {"messages": [{"role": "user", "text": "a"}]}, "messages"),
        (chat, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages"),
        (chat, {"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages"),
        (chat, {"tools": [TOOL], "extra": {"chat_template_kwargs": {"hide": True}}}, "messages"),
        (chat, {"extra": {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}}, "messages"),
    ],
    ids=lambda value: str(value)[:40] if isinstance(value, dict) else "",
)
def test_a_bad_field_is_named(served, call, fields, param):
    with pytest.raises(openai.BadRequestError) as refused:
        call(served, **fields)
    assert (refused.value.param, refused.value.type) == (param, "invalid_request_error")


def test_a_wrong_key_and_a_missing_route_raise_the_client_s_errors(served):
    with pytest.raises(openai.AuthenticationError, match="API key"):
        served.api.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.NotFoundError):
        served.api.embeddings.create(model=NAME, input="a")
