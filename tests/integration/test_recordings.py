"""Unmodified agents on real clients, recorded by a real server, and checked against transformers."""

import asyncio
import re
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import aiohttp
import anthropic
import numpy as np
import openai
import pytest
import requests
import torch
from support import ROOT, saved, serving, wait_until
from support.agent_loops import NUM_CALLS, anthropic_agent, chat_agent, responses_agent, sdk_agent
from support.agent_model import CHAT_TOOLS, FUNCTIONS, QUESTION, agent_model, agent_tokenizer
from support.families import true_routes

from rollout import EngineUnavailable, InvalidRequest, InvalidState, SamplingParams
from rollout.frontend.tool_calls import can_parse
from rollout.server.app import DIALECTS
from rollout.server.compat.chat_request import MAX_MESSAGES
from rollout.server.recordings.store import MAX_OPEN_REQUESTS
from trainer_bridge import AsyncRolloutClient, RolloutClient
from trainer_bridge.batches import padded, token_logprobs

pytestmark = pytest.mark.skipif(not can_parse(), reason="needs transformers' response parsing")

KEY = "secret-of-the-server"
MAX_RECORDED_BYTES = 3_000_000
PARAMS = SamplingParams(max_tokens=20, seed=0)
AGENTS = {
    "chat": chat_agent,
    "responses": responses_agent,
    "responses by id": partial(responses_agent, uses_ids=True),
    "anthropic": anthropic_agent,
    "agents sdk": sdk_agent,
    "agents sdk over chat": partial(sdk_agent, over_chat=True),
}
TOKENIZER = agent_tokenizer()
FIRST_SAMPLE, RECIPE = re.findall(r"```python\n(.*?)```", (ROOT / "docs/agents.md").read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(TOKENIZER, saved(agent_model(), tmp_path_factory.mktemp("agent")))


@pytest.fixture(scope="module")
def server(folder):
    flags = ["--device", "cpu", "--threads", 1, "--max-model-len", 2048, "--max-recorded-bytes", MAX_RECORDED_BYTES]
    with serving(folder, *flags, "--api-key", KEY) as server:
        yield server
    assert "Traceback" not in "".join(server.log), "".join(server.log)


@pytest.fixture
def model():
    return agent_model()


@pytest.fixture
def client(server, model):
    with RolloutClient(server.url, api_key=KEY) as client:
        client.resume()
        client.update_weights(model, version=0)
        yield client


def api_of(recording):
    return openai.OpenAI(base_url=recording.base_url, api_key=recording.api_key, max_retries=0)


def ask(recording, messages, **fields):
    """Returns the reply as an agent passes it back, and the ids that the model saw and drew."""
    extra = {"return_token_ids": True} | fields
    answer = api_of(recording).chat.completions.create(model="gpt-5", messages=messages, extra_body=extra)
    return answer.choices[0].message.to_dict(), answer.prompt_token_ids + answer.choices[0].token_ids


def ids_of(episode):
    return episode.prompt_ids + episode.token_ids


@torch.no_grad()
def gap(model, episodes, params=PARAMS):
    batch = padded(episodes)
    return (token_logprobs(model, batch, params, TOKENIZER) - batch.logprobs).abs().max()


def num_trained(episodes):
    return sum(sum(episode.loss_mask) for episode in episodes)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("agent", AGENTS.values(), ids=AGENTS)
def test_a_tool_loop_becomes_one_true_episode(agent, stream, client, model):
    before = client.status().generated_tokens
    with client.record(PARAMS) as recording:
        results, answer = agent(recording.base_url, recording.api_key, stream)
        (episode,) = recording.episodes()

    assert not recording.failures
    assert num_trained([episode]) == client.status().generated_tokens - before
    assert gap(model, [episode]) < 1e-4
    assert [message["content"] for message in episode.messages if message["role"] == "tool"] == results
    assert (episode.messages[-1]["content"], episode.finish_reason) == (answer, "stop")
    text = TOKENIZER.decode(episode.token_ids)
    assert text.count("<|im_end|>\n<|im_start|>user\n<tool_response>\n") == len(results) >= NUM_CALLS
    assert text.count("</think>") == len(episode.turns) == text.count("<|im_end|>\n<|im_start|>assistant\n") + 1
    assert TOKENIZER.encode(text) != episode.token_ids  # so tokenising again would have shown


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_the_apis_work_without_a_recording(stream, server, client):
    assert responses_agent(f"{server.url}/v1", KEY, stream)[1] in ("7", "9")
    assert anthropic_agent(server.url, KEY, stream)[1] in ("7", "9")


def test_all_apis_give_the_model_the_same_prompt(client):
    prompts = []
    for agent in (responses_agent, anthropic_agent):
        with client.record(PARAMS) as recording:
            agent(recording.base_url, recording.api_key)
            (episode,) = recording.episodes()
        prompts.append(ids_of(episode))
    assert prompts[0] == prompts[1]
    opening = [{"role": "system", "content": "Be brief."}, QUESTION]
    expected = TOKENIZER.apply_chat_template(opening, tools=CHAT_TOOLS, add_generation_prompt=True, tokenize=False)
    assert TOKENIZER.decode(episode.prompt_ids) == expected


def test_endings_and_refusals_are_in_each_apis_own_words(server, client):
    claude = anthropic.Anthropic(base_url=server.url, api_key=KEY)
    create = partial(claude.messages.create, model="default", messages=[QUESTION])
    cut = create(max_tokens=3)
    assert (cut.stop_reason, cut.usage.output_tokens, cut.content[0].type) == ("max_tokens", 3, "thinking")
    assert claude.messages.count_tokens(model="default", messages=[QUESTION]).input_tokens == cut.usage.input_tokens
    stopped = create(max_tokens=9, stop_sequences=["h"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "h")
    assert create(max_tokens=1, thinking={"type": "disabled"}).usage.input_tokens > cut.usage.input_tokens
    with pytest.raises(anthropic.BadRequestError, match=r"image.*messages\[0\]") as refusal:
        create(max_tokens=1, messages=[{"role": "user", "content": [{"type": "image", "source": {}}]}])
    assert refusal.value.body["error"]["type"] == "invalid_request_error"
    with pytest.raises(anthropic.AuthenticationError):
        claude.with_options(api_key="wrong").messages.create(model="default", messages=[QUESTION], max_tokens=1)

    create = partial(openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY).responses.create, model="default")
    cut = create(input="Hi", max_output_tokens=3)
    assert (cut.status, cut.incomplete_details.reason, cut.usage.output_tokens) == (
        "incomplete",
        "max_output_tokens",
        3,
    )
    for fields, cause in (
        ({"previous_response_id": cut.id}, "only in a recording"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, r"input\[0\]"),
    ):
        with pytest.raises(openai.BadRequestError, match=cause):
            create(**{"input": "Hi"} | fields)


def test_retries_rewrites_and_sub_agents_give_several_episodes(client, model):
    more = {"role": "user", "content": "Go on."}
    before = client.status().generated_tokens
    with client.record(PARAMS) as recording:
        first, first_ids = ask(recording, [QUESTION], tools=CHAT_TOOLS)
        _, dropped_ids = ask(recording, [QUESTION, first, more], tools=CHAT_TOOLS)
        _, sub_agent_ids = ask(recording, [more])
        _, rewritten_ids = ask(recording, [QUESTION, first | {"content": "Edited"}, more], tools=CHAT_TOOLS)
        first.pop("reasoning_content")  # as many agents do
        _, retried_ids = ask(recording, [QUESTION, first, more], tools=CHAT_TOOLS)
        episodes = recording.episodes()

    assert list(map(ids_of, episodes)) == [dropped_ids, sub_agent_ids, rewritten_ids, retried_ids]
    assert dropped_ids[: len(first_ids)] == retried_ids[: len(first_ids)] == first_ids
    assert "Edited" in TOKENIZER.decode(rewritten_ids)
    assert [episode.loss_mask[0] for episode in episodes] == [False, True, True, True]
    assert num_trained(episodes) == client.status().generated_tokens - before
    assert gap(model, episodes) < 1e-4


def test_the_habits_of_agent_harnesses_keep_one_episode(client):
    marked = QUESTION | {"cache_control": {"type": "ephemeral"}}  # only ever on the last message
    with client.record(PARAMS) as recording:
        empty, ids = ask(recording, [marked], reasoning_effort="none", max_tokens=1, stop="<think>")
        ask(recording, [QUESTION, empty | {"content": None}, marked], reasoning_effort="none")
        (episode,) = recording.episodes()
        assert ids_of(episode)[: len(ids)] == ids and "</think>" in TOKENIZER.decode(episode.prompt_ids)

        api = api_of(recording)
        api.responses.create(model="gpt-5", instructions="A", input=[{"role": "developer", "content": "B"}, QUESTION])
        assert recording.episodes()[-1].messages[:2] == [{"role": "system", "content": "A\n\nB"}, QUESTION]
        with pytest.raises(openai.NotFoundError):
            api.responses.compact(model="gpt-5", input="Hi")
        with pytest.raises(openai.BadRequestError, match=r"prompt is too long.*maximum context length is 2048") as full:
            api.responses.create(model="gpt-5", input="x" * 3000)
        assert full.value.code == "context_length_exceeded"
        with pytest.raises(openai.BadRequestError, match=f"at most {MAX_MESSAGES} messages"):
            ask(recording, [QUESTION] * (MAX_MESSAGES + 1))


def test_the_trainer_may_keep_stop_strings_in_the_reply(client):
    with client.record(SamplingParams(stop="<th", include_stop_str_in_output=True)) as recording:
        assert ask(recording, [QUESTION])[0]["content"] == "<th"


def test_a_tool_loop_goes_on_through_sleep_and_syncs(client, model):
    newer = agent_model(seed=1)
    with client.record(PARAMS) as recording, ThreadPoolExecutor(1) as pool:
        reply, _ = ask(recording, [QUESTION], tools=CHAT_TOOLS)
        client.sleep()
        messages = [QUESTION, reply, QUESTION]
        asking = pool.submit(ask, recording, messages, tools=CHAT_TOOLS, tool_choice="required", max_tokens=12)
        wait_until(lambda: recording.episodes() and "still running" in str(recording.failures))
        client.update_weights(newer, version=1)
        client.wake()
        asking.result(60)
        (episode,) = recording.episodes()
    batch = padded([episode])
    for version, weights in enumerate((model, newer)):
        gaps = token_logprobs(weights, batch, PARAMS, TOKENIZER) - batch.logprobs
        assert gaps[batch.loss_mask & (batch.weight_versions == version)].abs().max() < 1e-4


def test_a_prefill_follows_the_turns_before_it(client, model):
    with client.record(PARAMS) as recording:
        claude = anthropic.Anthropic(base_url=recording.base_url, api_key=recording.api_key)
        create = partial(claude.messages.create, model="claude", max_tokens=20)
        messages = [QUESTION, {"role": "assistant", "content": create(messages=[QUESTION]).content}, QUESTION]
        assert not create(messages=[*messages, {"role": "assistant", "content": "It is 7"}]).content  # EOS follows 7
        create(messages=[*messages, {"role": "assistant", "content": "It is 7"}, QUESTION])
        (episode,) = recording.episodes()
    assert len(episode.turns) == 3 and episode.turns[1].token_ids == [TOKENIZER.eos_token_id]
    assert "It is 7<|im_end|>\n<|im_start|>user" in TOKENIZER.decode(episode.token_ids)
    assert gap(model, [episode]) < 1e-4


def test_following_the_template_starts_an_episode_where_it_drops_reasoning(client, model):
    with client.record(PARAMS, follow_template=True) as recording:
        reply, _ = ask(recording, [QUESTION])
        messages = [QUESTION, reply, QUESTION]
        ask(recording, messages)
        episodes = recording.episodes()
    shown = TOKENIZER.decode(episodes[1].prompt_ids)
    assert shown == TOKENIZER.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert "<think>" not in shown and gap(model, episodes) < 1e-4


def test_the_trainers_settings_hold_and_episodes_carry_masks_routes_and_versions(client, model):
    params = SamplingParams(temperature=3, top_k=4, max_tokens=5, return_sampling_mask=True, return_routed_experts=True)
    ignored = {"temperature": 0, "top_k": 1, "repetition_penalty": 2, "seed": 1, "max_tokens": 99, "n": 3}
    with client.record(params) as recording:
        reply, _ = ask(recording, [QUESTION], **ignored)
        client.update_weights(model, version=5)
        ask(recording, [QUESTION, reply, QUESTION], **ignored | {"max_tokens": 2})
        episodes = recording.episodes()

    assert [len(episode.turns) for episode in episodes] == [1, 1, 2, 2, 2]
    assert gap(model, episodes, params) < 1e-4
    last = episodes[-1]
    assert [(len(turn.token_ids), *set(turn.weight_versions)) for turn in last.turns] == [(5, 0), (2, 5)]
    assert {len(row) for row, is_drawn in zip(last.sampling_mask, last.loss_mask, strict=True) if is_drawn} <= {4, 5}
    for episode in episodes:
        assert (np.sort(episode.routed_experts.numpy()) == true_routes(model, episode)).all()
    with pytest.raises(InvalidRequest, match="cannot set n"):
        client.record(SamplingParams(n=2))
    with pytest.raises(InvalidRequest, match="stop_token_ids"), client.record(SamplingParams(stop_token_ids=[9999])):
        pass


def test_the_trainer_chooses_the_policy(client, model):
    client.snapshot("old")
    client.update_weights(newer := agent_model(seed=1))
    for policy, served in (("old", model), (None, newer)):
        with client.record(SamplingParams(policy=policy, max_tokens=8)) as recording:
            api_of(recording).responses.create(model="default" if policy else "old", input="Hi")
            assert gap(served, recording.episodes()) < 1e-4
            assert [card.id == "old" for card in api_of(recording).models.list()] == [bool(policy)]
    client.drop_policy("old")
    with pytest.raises(InvalidRequest, match="old"), client.record(SamplingParams(policy="old")):
        pass


def test_an_agents_constraints_hold_and_the_trainer_can_follow_them(client, model):
    params = SamplingParams(max_tokens=200, frequency_penalty=1, seed=0)
    schema = {"enum": [8, 9]}
    with client.record(params) as recording:
        claude = anthropic.Anthropic(base_url=recording.base_url, api_key=recording.api_key)
        tools = [
            {"name": name, "input_schema": {"type": "object", "additionalProperties": False}} for name in FUNCTIONS
        ]
        create = partial(
            claude.messages.create, model="claude", max_tokens=200, tools=tools, thinking={"type": "adaptive"}
        )
        called = create(messages=[QUESTION], tool_choice={"type": "tool", "name": "multiply"}).content
        result = {"type": "tool_result", "tool_use_id": called[-1].id, "content": "12"}
        messages = [QUESTION, {"role": "assistant", "content": called}, {"role": "user", "content": [result]}]
        output_config = {"format": {"type": "json_schema", "schema": schema}}
        answer = create(messages=messages, tool_choice={"type": "none"}, output_config=output_config)
        brief = create(messages=messages, thinking={"type": "enabled", "budget_tokens": 1})
        text = {"format": {"type": "json_schema", "name": "digit", "schema": schema}}
        response = api_of(recording).responses.create(model="gpt-5", input="Hi", text=text)
        episodes = recording.episodes()

    assert called[-1].name == "multiply" and brief.content[0].thinking in ("a", "o")
    assert answer.content[-1].text == response.output_text == "9"
    assert [len(episode.turns) for episode in episodes] == [2, 2, 1]
    assert False in episodes[1].turns[1].loss_mask
    assert gap(model, episodes, params) < 1e-4


def test_a_recordings_key_opens_only_its_own_generation(server, client):
    with client.record() as recording, client.record() as other, requests.Session() as http:
        http.headers["Authorization"] = f"Bearer {recording.api_key}"
        for route in (route for routes in DIALECTS.values() for route in routes if route.access != "open"):
            path = route.path.replace("{name}", other.base_url.split("/")[-2])
            assert http.request(route.method, server.url + path, json={}).status_code == 401, route.path
        assert api_of(recording).models.list().data
        assert not other.episodes() and not other.failures
        client.pause()
        with ThreadPoolExecutor(1) as pool:
            asking = pool.submit(ask, recording, [QUESTION], request_id="the trainer's")
            wait_until(lambda: client.status().waiting)
            stream = client.stream([[5]], SamplingParams(max_tokens=1), ["the trainer's"])
            client.resume()
            assert list(stream) and asking.result()
    with pytest.raises(openai.AuthenticationError, match="closed"):
        ask(recording, [QUESTION])
    with pytest.raises(InvalidRequest, match="closed"):
        recording.episodes()


def test_requests_that_leave_no_turn_are_reported(client, caplog):
    with ThreadPoolExecutor(1) as pool:
        with client.record(PARAMS) as recording:
            with pytest.raises(openai.BadRequestError, match="fills the context"):
                ask(recording, [{"role": "user", "content": "x" * 3000}])
            client.pause()
            api = api_of(recording)
            api.responses.create(model="gpt-5", input="Hi", stream=True).close()
            wait_until(lambda: not client.status().waiting)
            events = api.responses.create(model="gpt-5", input="Hi", stream=True)
            client.abort()
            assert "aborted" in list(events)[-1].response.error.message
            unanswered = pool.submit(ask, recording, [QUESTION])
            wait_until(lambda: client.status().waiting)

            assert recording.episodes() == []
            causes = ("fills the context", "left before", "aborted", "still running")
            assert [cause in found for cause, found in zip(causes, recording.failures, strict=True)] == [True] * 4
            assert set(recording.failures.values()) == {1} and "in no episode" in caplog.text
        with pytest.raises(openai.APIConnectionError):
            unanswered.result(20)
    wait_until(lambda: not client.status().waiting)


def test_memory_is_bounded_and_what_was_recorded_stays(client):
    with client.record(PARAMS, max_bytes=12_000) as recording:
        with pytest.raises(openai.BadRequestError, match="n is too large"):
            ask(recording, [QUESTION | {"unseen": "x" * 1000}], n=8)
        with pytest.raises(openai.BadRequestError, match="max_bytes"):
            for num_answered in range(10):  # noqa: B007
                ask(recording, [QUESTION])
        assert len(recording.episodes()) == num_answered > 0 and "max_bytes" in str(recording.failures)
    with client.record(PARAMS) as recording:
        ask(recording, [QUESTION | {"unseen": "x" * MAX_RECORDED_BYTES}])
        with pytest.raises(openai.ConflictError, match="--max-recorded-bytes"):
            ask(recording, [QUESTION])
        with pytest.raises(InvalidState, match="--max-recorded-bytes"), client.record():
            pass
        assert len(recording.episodes()) == 1
    with client.record(PARAMS) as recording:
        assert ask(recording, [QUESTION])


def test_an_agent_cannot_fill_the_queue(client):
    async def flood(recording):
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
            post = partial(http.post, f"{recording.base_url}/responses", headers={"X-Api-Key": recording.api_key})
            sent = [post(json={"input": "Hi", "stream": True}) for _ in range(MAX_OPEN_REQUESTS + 1)]
            return sorted(response.status for response in await asyncio.gather(*sent))

    client.pause()
    with client.record(PARAMS) as recording:
        with pytest.raises(openai.BadRequestError, match="n may be at most"):
            ask(recording, [QUESTION], n=65)
        assert asyncio.run(flood(recording)) == [200] * MAX_OPEN_REQUESTS + [429]


def test_a_recording_expires_only_without_its_trainer(server, client):
    post = partial(requests.post, headers={"Authorization": f"Bearer {KEY}"}, timeout=20)
    with client.record(expires_after=1) as recording:
        abandoned = post(f"{server.url}/recordings/open", json={"expires_after": 1.3}).json()
        chat_agent(server.url + abandoned["path"], abandoned["api_key"], max_turns=1)
        wait_until(lambda: time.sleep(0.05) or "turns has expired" in "".join(server.log))
        assert recording.episodes() == []
    read = post(f"{server.url}/recordings/read", json={"recording_id": abandoned["recording_id"]})
    assert read.status_code == 400 and "expired" in read.text


def test_a_server_that_has_lost_the_trainers_weights_opens_no_recording(server, client):
    body = {"least_epoch": client.status().epoch + 1}
    refusal = requests.post(f"{server.url}/recordings/open", json=body, headers={"X-Api-Key": KEY}, timeout=20)
    assert refusal.status_code == 409 and "restarted" in refusal.text


async def record_agents(client, num_agents, seed, **options):
    async def run(index):
        async with client.record(SamplingParams(max_tokens=20, seed=seed + index), **options) as recording:
            await asyncio.to_thread(chat_agent, recording.base_url, recording.api_key, max_turns=3)
            return recording.base_url, await recording.episodes()

    return await asyncio.gather(*map(run, range(num_agents)))


@pytest.mark.slow
@pytest.mark.parametrize("follow_template", [False, True])
def test_grpo_on_recorded_episodes_learns(follow_template, server, client, model):
    """The reward is the share of three turns that call `add`. At first, one in six does."""
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)

    def reward(episodes):
        replies = [message for message in episodes[-1].messages if message["role"] == "assistant"]
        names = [call["function"]["name"] for reply in replies for call in reply.get("tool_calls", ())]
        return names.count("add") / 3

    async def train():
        means, most_episodes = [], 0
        async with AsyncRolloutClient(server.url, api_key=KEY) as trainer:
            for step in range(5):
                runs = [run for _, run in await record_agents(trainer, 8, 8 * step, follow_template=follow_template)]
                rewards = torch.tensor([reward(run) for run in runs])
                advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
                advantages = advantages.repeat_interleave(torch.tensor([len(run) for run in runs]))
                batch = padded([episode for run in runs for episode in run])
                log_ratio = (token_logprobs(model, batch, PARAMS) - batch.logprobs)[batch.loss_mask]
                assert log_ratio.abs().max() < 1e-4 and (batch.weight_versions[batch.loss_mask] == step).all()
                (-(log_ratio.exp() * advantages[batch.sample_index][batch.loss_mask]).mean()).backward()
                optimizer.step()
                optimizer.zero_grad()
                await trainer.update_weights(model)
                means.append(rewards.mean().item())
                most_episodes = max(most_episodes, *map(len, runs))
                print(f"step {step}: reward {means[-1]:.2f}, logprob gap {log_ratio.abs().max():.1e}")
        assert means[-1] > means[0] + 0.3, means
        assert (most_episodes > 1) == follow_template

    asyncio.run(train())


@pytest.mark.slow
def test_the_manuals_recipe_trains_an_agent(folder, capsys, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    exec(RECIPE.replace("Qwen/Qwen3-0.6B", str(folder)).replace("STEPS = 20", "STEPS = 2"), {})

    gaps = re.findall(r"logprob gap (\S+)", capsys.readouterr().out)
    assert len(gaps) == 2 and max(map(float, gaps)) < 1e-4


def test_the_manuals_first_sample_runs(client):
    names = {"client": client, "run_my_agent": lambda api: chat_agent(api.base_url, api.api_key)}
    exec(FIRST_SAMPLE, names)
    assert names["batch"].loss_mask.any()


@pytest.mark.slow
def test_recordings_spread_over_servers_and_replicas_and_a_lost_one_is_named(folder, server, client, model):
    async def run(second):
        async with AsyncRolloutClient([server.url, second.url], api_key=KEY) as trainer:
            await trainer.update_weights(model, version=3)
            runs = await record_agents(trainer, 4, seed=0)
            assert sorted(url.startswith(second.url) for url, _ in runs) == [False, False, True, True]
            episodes = [episode for _, (episode,) in runs]
            assert gap(model, episodes) < 1e-4 and {max(episode.weight_versions) for episode in episodes} == {3}

            async with trainer.record() as kept, trainer.record() as lost:
                second.terminate()
                second.wait()
                assert await kept.episodes() == []
                with pytest.raises(EngineUnavailable, match=second.url):
                    await lost.episodes()
            assert all(url.startswith(server.url) for url, _ in await record_agents(trainer, 2, seed=0))

    flags = ["--device", "cpu", "--threads", 1, "--max-model-len", 2048, "--dp-size", 2, "--api-key", KEY]
    with serving(folder, *flags) as second:
        asyncio.run(run(second))
