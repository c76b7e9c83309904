"""A tiny model that reasons, and then calls a tool or answers, with Qwen3's template. And agents on real clients.

Each token makes a few others likely, and the layers before the head shift their odds with the whole context. Neither
its reasoning nor its calls are spelt as the tokenizer and the template would spell them.
"""

import json

import anthropic
import openai
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from support.families import build
from support.word_models import TEMPLATES

ADD, MULTIPLY = ('{"name":"add","arguments":{"a":3,"b":4}}', '{"arguments":{"b":4,"a":3},"name":"multiply"}')
FOLLOWERS = {
    "\n": ["<think>"],
    "<think>": ["a", "o"],
    "a": ["h"],
    "o": ["h"],
    "h": ["</think>"],
    "</think>": ["<tool_call>", "7", "9"],
    "<tool_call>": [ADD, MULTIPLY],
    ADD: ["</tool_call>"],
    MULTIPLY: ["</tool_call>"],
    "</tool_call>": ["<|im_end|>"],
    "7": ["<|im_end|>"],
    "9": ["<|im_end|>"],
}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}, "required": ["a", "b"]}
FUNCTIONS = {"add": lambda a, b: a + b, "multiply": lambda a, b: a * b}
CHAT_TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in FUNCTIONS]
QUESTION = {"role": "user", "content": "What is 3 + 4?"}
NUM_CALLS = 2  # each agent asks again until the model has made as many


def agent_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: id for id, letter in enumerate(alphabet)}, merges=[]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    template = (TEMPLATES / "qwen3.jinja").read_text()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, eos_token="<|im_end|>")
    tokenizer.add_tokens(["<|im_start|>"], special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>", "ah", "oh", ADD, MULTIPLY])
    tools = tokenizer.apply_chat_template([QUESTION], tools=CHAT_TOOLS, tokenize=False)
    tokenizer.add_tokens([line for line in tools.splitlines() if len(line) > 40] + [json.dumps(SCHEMA)])  # for speed
    return tokenizer


@torch.no_grad()
def agent_model(seed=0):
    tokenizer = agent_tokenizer()
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    model = build("qwen3_moe", seed=seed, tie_word_embeddings=False, moe_intermediate_size=24, **ids)
    embeddings = model.model.embed_tokens.weight.mul_(100)
    logits = torch.zeros(len(FOLLOWERS), len(tokenizer))
    for row, followers in zip(logits, FOLLOWERS.values(), strict=True):
        row[[tokenizer.encode(follower)[0] for follower in followers]] = 24
    hidden = model.model.norm(embeddings[[tokenizer.encode(token)[0] for token in FOLLOWERS]])
    head = model.lm_head.weight  # it stays random in the directions that only the context moves
    head += (torch.linalg.pinv(hidden) @ (logits - hidden @ head.T)).T
    return model


def call(name, arguments):
    return str(FUNCTIONS[name](**json.loads(arguments) if isinstance(arguments, str) else arguments))


def chat_agent(base_url, api_key, stream=False, max_turns=100):
    api = openai.OpenAI(base_url=base_url, api_key=api_key)
    messages, results = [QUESTION], []
    for _ in range(max_turns):
        request = {"model": "default", "messages": messages, "tools": CHAT_TOOLS}
        if stream:
            with api.chat.completions.stream(**request | {"tools": openai.omit}, extra_body=request) as chunks:
                message = chunks.get_final_completion().choices[0].message
        else:
            message = api.chat.completions.create(**request).choices[0].message
        messages.append(message)
        for each in message.tool_calls or ():
            results.append(call(each.function.name, each.function.arguments))
            messages.append({"role": "tool", "tool_call_id": each.id, "content": results[-1]})
        if not message.tool_calls:
            if len(results) >= NUM_CALLS:
                break
            messages.append(QUESTION)
    return results, message.content


def responses_agent(base_url, api_key, stream=False, uses_ids=False):
    api = openai.OpenAI(base_url=base_url, api_key=api_key, _strict_response_validation=True)
    tools = [{"type": "function", "name": name, "parameters": SCHEMA} for name in FUNCTIONS]
    request, results = {"model": "default", "instructions": "Be brief.", "tools": tools, "input": [QUESTION]}, []
    while True:
        if stream:
            with api.responses.stream(**request) as events:
                text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
                response = events.get_final_response()
            assert text == response.output_text
        else:
            response = api.responses.create(**request)
        if uses_ids:
            request |= {"previous_response_id": response.id, "input": []}
        else:
            request["input"] += response.output
        calls = [item for item in response.output if item.type == "function_call"]
        for each in calls:
            results.append(call(each.name, each.arguments))
            request["input"].append({"type": "function_call_output", "call_id": each.call_id, "output": results[-1]})
        if not calls:
            if len(results) >= NUM_CALLS:
                return results, response.output_text
            request["input"].append(QUESTION)


def anthropic_agent(base_url, api_key, stream=False):
    api = anthropic.Anthropic(base_url=base_url, api_key=api_key, _strict_response_validation=True)
    tools = [{"name": name, "input_schema": SCHEMA} for name in FUNCTIONS]
    messages, results = [QUESTION], []
    while True:
        request = {"model": "default", "max_tokens": 50, "system": "Be brief.", "tools": tools, "messages": messages}
        if stream:
            with api.messages.stream(**request) as events:
                message = events.get_final_message()
        else:
            message = api.messages.create(**request)
        messages.append({"role": "assistant", "content": message.content})
        calls = [block for block in message.content if block.type == "tool_use"]
        assert message.stop_reason == ("tool_use" if calls else "end_turn")
        for each in calls:
            results.append(call(each.name, each.input))
            result = {"type": "tool_result", "tool_use_id": each.id, "content": results[-1]}
            messages.append({"role": "user", "content": [result]})
        if not calls:
            if len(results) >= NUM_CALLS:
                return results, message.content[-1].text
            messages.append(QUESTION)


def sdk_agent(base_url, api_key, stream=False, over_chat=False):
    """OpenAI's Agents SDK, which runs the tool loop itself."""
    import asyncio

    import agents

    agents.set_tracing_disabled(True)
    results = []

    def as_tool(name):
        def run(a: int, b: int) -> str:
            results.append(call(name, {"a": a, "b": b}))
            return results[-1]

        return agents.function_tool(run, name_override=name)

    async def play():
        async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as api:
            model = (agents.OpenAIChatCompletionsModel if over_chat else agents.OpenAIResponsesModel)("default", api)
            agent = agents.Agent(
                "calculator", instructions="Be brief.", tools=list(map(as_tool, FUNCTIONS)), model=model
            )
            items = []
            while len(results) < NUM_CALLS:
                if stream:
                    result = agents.Runner.run_streamed(agent, [*items, QUESTION], max_turns=30)
                    async for _ in result.stream_events():
                        pass
                else:
                    result = await agents.Runner.run(agent, [*items, QUESTION], max_turns=30)
                items = result.to_input_list()
            return results, result.final_output

    return asyncio.run(play())
