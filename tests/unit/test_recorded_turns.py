"""Agents that do anything with their history, against the matching of a recording. A mock draws the replies."""

import asyncio
import itertools
import json
import random
import re
from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest
from support import saved
from support.agent_model import CHAT_TOOLS, agent_tokenizer
from support.chat_models import chat_tokenizer

from rollout import Sample, SamplingParams
from rollout.frontend import turns
from rollout.frontend.chat_template import render_chat
from rollout.frontend.response_parser import ParsedMessage
from rollout.frontend.tokenizer import Tokenizer
from rollout.frontend.tool_calls import ToolCall
from rollout.protocol.codec import MSGPACK
from rollout.protocol.outputs import Completion, RoutedExperts
from rollout.protocol.recordings import OpenRecording, Recorded
from rollout.server.compat.chat_request import ChatRequest
from rollout.server.recordings.recorder import RequestRecorder
from rollout.server.recordings.store import Recordings
from trainer_bridge.recordings import episodes_of

TOKENIZER = agent_tokenizer()
WORDS = ["ah", "oh"]  # so few that many replies read alike


def without_reasoning(text):
    return re.sub(r"<think>\n.*?\n</think>\n\n", "", text, flags=re.DOTALL)


def routes_of(ids):
    return bytearray(id % 256 for id in ids[:-1])


class Agent:
    """Sends requests that overlap, and notes what the model saw and drew."""

    def __init__(self, seed, state, recording):
        self.rng, self.state, self.recording = random.Random(seed), state, recording
        self.histories = [([], CHAT_TOOLS, [])]  # each with its tools, and the ids of its last turn
        self.drawn = {}  # the ids up to each turn's end, by the number that is also its tokens' version
        self.numbers = itertools.count()
        self.seen = Counter()

    def user(self):
        return {"role": "user", "content": self.rng.choice(WORDS)}

    def next_request(self):
        """Returns messages and tools, and the ids of the turn that they continue if they are known to."""
        history, tools, ids = self.rng.choice(self.histories[-3:] if self.rng.random() < 0.7 else self.histories)
        messages = json.loads(json.dumps(history))
        change = self.rng.choice(["none"] * 5 + ["more keys", "no reasoning", "reasoning", "content", "cut", "tools"])
        replies = [message for message in messages if message["role"] == "assistant"]
        if change == "more keys":
            messages = [message | {"refusal": None} for message in messages]
        elif change == "no reasoning":
            for reply in replies:
                reply.pop("reasoning_content", None)
        elif change == "reasoning" and replies:
            self.rng.choice(replies)["reasoning_content"] = "edited"
        elif change == "content" and messages:
            self.rng.choice(messages)["content"] = "edited"
        elif change == "cut":
            messages = [self.user(), *messages[self.rng.randint(0, len(messages)) :]]
        elif change == "tools":
            tools = [] if tools else CHAT_TOOLS
        calls = messages[-1].get("tool_calls", ()) if messages else ()
        answers = [{"role": "tool", "tool_call_id": call["id"], "content": "7"} for call in calls]
        return (
            messages + (answers or [self.user()]),
            tools,
            ids if change in ("none", "more keys", "no reasoning") else [],
        )

    async def send(self):
        messages, tools, earlier_ids = self.next_request()
        recorder = RequestRecorder(self.state, self.recording)
        params = SamplingParams(n=self.rng.choice([1, 1, 2]))
        request = recorder.adjust(ChatRequest(messages=messages, tools=tools, params=params, request_id=""))
        prompt_ids = await recorder.prompt_ids(request)
        self.check_prompt(prompt_ids, messages, tools, earlier_ids)
        return [(recorder, prompt_ids, messages, tools)] * params.n

    def check_prompt(self, prompt_ids, messages, tools, earlier_ids):
        shown = TOKENIZER.decode(prompt_ids)
        rendered = TOKENIZER.apply_chat_template(messages, tools=tools, add_generation_prompt=True, tokenize=False)
        assert without_reasoning(shown) == without_reasoning(rendered)
        assert shown.count("<think>\nedited") >= rendered.count("<think>\nedited")
        if self.recording.settings.follow_template:
            assert shown == rendered
        elif earlier_ids:
            # It has the ids of that turn, or of one that differs only in what the agent has not sent.
            start = without_reasoning(TOKENIZER.decode(earlier_ids))
            continued = [ids for ids in self.drawn.values() if prompt_ids[: len(ids)] == ids]
            assert start in [without_reasoning(TOKENIZER.decode(ids)) for ids in continued]
        self.seen["continued"] += TOKENIZER.encode(shown) != prompt_ids

    def draw(self, recorder, prompt_ids, messages, tools):
        calls = [ToolCall("add", {"a": 10**30})] if tools and self.rng.random() < 0.5 else []
        message = ParsedMessage(self.rng.choice(WORDS), "" if calls else self.rng.choice(WORDS), calls)
        call_text = '<tool_call>\n{"name": "add", "arguments": {"a": %d}}\n</tool_call>' % 10**30  # noqa: UP031
        text = f"<think>\n{message.reasoning}\n</think>\n\n{call_text if calls else message.content}"
        ids = [id for letter in text for id in TOKENIZER.encode(letter)] + [TOKENIZER.eos_token_id]
        number = next(self.numbers)
        sample = Sample(request_id="", prompt_index=0, prompt_ids=prompt_ids, seed=0, text=text, finish_reason="stop")
        sample.token_ids, sample.logprobs, sample.weight_versions = ids, [-1.0] * len(ids), [number] * len(ids)
        sample.routed_experts = RoutedExperts(1, 1, 1, routes_of(prompt_ids + ids))
        recorder.drawn(SimpleNamespace(sample=sample, message=message))
        self.drawn[number] = prompt_ids + ids
        self.seen["tokens"] += len(ids)
        self.histories.append(([*messages, message.to_dict()], tools, prompt_ids + ids))

    async def play(self, num_requests):
        unfinished = []
        for left in reversed(range(num_requests)):
            unfinished += await self.send()
            self.rng.shuffle(unfinished)
            while unfinished and (not left or self.rng.random() < 0.7):
                self.draw(*unfinished.pop())

    def check_episodes(self, episodes):
        trained = Counter()
        for episode in episodes:
            ids = episode.prompt_ids + episode.token_ids
            assert ids in self.drawn.values()
            assert episode.routed_experts.data == routes_of(ids)
            assert episode.loss_mask == [version >= 0 for version in episode.weight_versions]
            assert episode.logprobs == [-float(is_trained) for is_trained in episode.loss_mask]
            ends = {number: end for end, number in enumerate(episode.weight_versions, len(episode.prompt_ids) + 1)}
            ends.pop(-1, None)
            assert all(ids[:end] == self.drawn[number] for number, end in ends.items())
            trained.update(ends.keys())
            self.seen["shared"] += len(ends) < len(episode.turns)
        assert trained == Counter(self.drawn.keys())
        assert sum(sum(episode.loss_mask) for episode in episodes) == self.seen["tokens"]


@pytest.mark.parametrize("follow_template", [False, True])
def test_every_episode_is_true_and_every_turn_is_trained_on_once(follow_template, tmp_path):
    state = SimpleNamespace(tokenizer=Tokenizer(saved(TOKENIZER, tmp_path), False))
    seen = Counter()

    async def play(seed):
        recordings = Recordings(max_bytes=1)
        recording_id = recordings.open(OpenRecording(follow_template=follow_template))
        agent = Agent(seed, state, recordings.get(recording_id))
        await agent.play(num_requests=25)
        recorded = MSGPACK.decode(MSGPACK.encode(await agent.recording.read()), Recorded)
        agent.check_episodes(episodes_of(recorded.turns))
        recordings.close(recording_id)
        recordings.open(OpenRecording())  # which fits only if every byte has been given back
        seen.update(agent.seen)

    for seed in range(8):
        asyncio.run(play(seed))
    assert seen["continued"] > 10 and seen["shared"] > 3, seen


@pytest.mark.parametrize("template", ["qwen3_5_think", "llama3_1", "gptoss", "gemma4", "glm4moe"])
def test_other_templates_continue_after_calls_and_answers(template, tmp_path):
    tokenizer = chat_tokenizer(template)
    state = SimpleNamespace(tokenizer=Tokenizer(saved(tokenizer, tmp_path), False))
    calls = [ParsedMessage("Hm", "", [ToolCall("add", {"a": a, "b": 4})]) for a in (1, 2)]

    async def play():
        recordings = Recordings(max_bytes=1)
        recording = recordings.get(recordings.open(OpenRecording()))
        messages = [{"role": "user", "content": "Add."}]
        for number, message in enumerate([*calls, ParsedMessage("So", "6", []), calls[0]]):
            recorder = RequestRecorder(state, recording)
            request = ChatRequest(messages=messages, tools=CHAT_TOOLS, params=SamplingParams(), request_id="")
            ids = await recorder.prompt_ids(recorder.adjust(request))
            sample = Sample(request_id="", prompt_index=0, prompt_ids=ids, seed=0, finish_reason="length")
            sample.token_ids, sample.logprobs, sample.weight_versions = [number], [-1.0], [0]
            recorder.drawn(SimpleNamespace(sample=sample, message=message))
            role = (
                {"role": "tool", "tool_call_id": message.tool_calls[0].id} if message.tool_calls else {"role": "user"}
            )
            messages += [message.to_dict(), role | {"content": f"answer {number}"}]
        return episodes_of((await recording.read()).turns)

    (episode,) = asyncio.run(play())
    assert list(itertools.compress(episode.token_ids, episode.loss_mask)) == [0, 1, 2, 3]
    assert re.findall(r"answer (\d)", tokenizer.decode(episode.token_ids)) == ["0", "1", "2"]


def long_chat(num_turns):
    """Returns a chat that ends with a call and its result."""
    messages = [{"role": "system", "content": "Be brief."}]
    for number in range(num_turns):
        if number % 5 == 0:
            messages += [{"role": "assistant", "content": "Done."}] if number else []
            messages.append({"role": "user", "content": f"Task {number}"})
        call = ToolCall("add", {"a": number, "b": 4})
        messages.append(ParsedMessage("", "", [call]).to_dict())
        messages.append({"role": "tool", "tool_call_id": call.id, "content": f"answer {number}"})
    return messages


@pytest.mark.parametrize("template", ["qwen3_5_think", "llama3_1", "gptoss", "gemma4", "glm4moe"])
def test_only_the_ends_of_a_long_chat_are_rendered_for_the_next_turn(template, monkeypatch):
    tokenizer = chat_tokenizer(template)
    *history, reply, result = messages = long_chat(40)
    whole = render_chat(tokenizer, messages, tools=CHAT_TOOLS)  # which have no descriptions
    lengths = []

    def render(tokenizer, messages, *first_checked, **options):
        lengths.append(len(messages))
        return render_chat(tokenizer, messages, *first_checked, **options)

    monkeypatch.setattr(turns, "render_chat", render)
    encode = partial(tokenizer.encode, add_special_tokens=False)
    ids = turns.ids_after_turn(tokenizer, history, reply, Completion(), [result], {"tools": CHAT_TOOLS}, encode)
    assert "answer 39" in tokenizer.decode(ids) and whole.endswith(tokenizer.decode(ids))
    assert max(lengths) < 25


def test_a_system_message_that_the_template_drops_is_refused():
    system = {"role": "system", "content": "Be brief."}
    with pytest.raises(ValueError, match=r"shows nothing .* 'system'"):
        render_chat(chat_tokenizer("gptoss"), [system, {"role": "user", "content": "Hi"}, system])
