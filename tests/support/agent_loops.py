"""A tool loop on each real client. Each returns the tools' results and the last answer."""

import asyncio
import json

import anthropic
import openai

from support.agent_model import CHAT_TOOLS, FUNCTIONS, QUESTION, SCHEMA

NUM_CALLS = 2  # each agent asks again until the model has made as many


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
