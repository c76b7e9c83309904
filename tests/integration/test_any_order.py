"""Any order of calls, on a real engine or pool whose KV cache is too small for its samples. ORDERS=500 runs longer."""

import asyncio
import copy
import os
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

import aiohttp
import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from msgspec.structs import replace
from support import PROMPTS, ROOT, VOCAB, byte_tokenizer, gaps, output_of, saved, tiny_model
from support.adapters import adapted
from support.score_checks import assert_score_is_true

from rollout import InvalidRequest, InvalidState, RolloutError, Sample, SamplingParams, SyncError
from trainer_bridge import AsyncRolloutClient

NORM = "model.norm.weight"
MODES = st.sampled_from(["recompute", "keep", "wait", "abort"])
TRANSPORTS = st.sampled_from(["ipc", "http", "broadcast", "ipc"])
PARAMS = st.builds(
    SamplingParams,
    n=st.integers(1, 4),
    max_tokens=st.sampled_from([200, 1, 30, 90]),
    ignore_eos=st.just(True),
    temperature=st.sampled_from([1.0, 0.0]),  # greedy samples repeat themselves, which brings drafts
    repetition_penalty=st.sampled_from([1.0, 1.3]),
    frequency_penalty=st.sampled_from([0.0, 0.0, 0.2]),
    logit_bias=st.sampled_from([None, {9: 3.0}]),
    return_entropy=st.booleans(),
    seed=st.integers(0, 3),
)
DIGITS, LETTERS = "0123456789", "abcdefghijklmnopqrstuvwxyz"  # the first tokens
# The stop token is a digit, and only min_tokens keeps a sample from ending after a pair.
CONSTRAINED = PARAMS.map(lambda p: replace(p, regex="([0-9][a-z])*", stop_token_ids=[0], min_tokens=p.max_tokens))
NAMES = st.sampled_from(["first", "second"])
CALLS = st.lists(st.tuples(st.sampled_from(PROMPTS), PARAMS | CONSTRAINED, st.booleans()), min_size=1, max_size=3)
FAULTS = {
    "missing": lambda tensors: tensors[:5],
    "not finite": lambda tensors: [(name, t * torch.nan if name == NORM else t) for name, t in tensors],
    "misshapen": lambda tensors: [(name, t[1:] if name == NORM else t) for name, t in tensors],
    "repeated": lambda tensors: tensors + tensors[1:2],
}


@dataclass
class Request:
    id: str
    params: SamplingParams
    first_version: int
    task: asyncio.Task = None
    endings: set = field(default_factory=lambda: {"length"})  # those that the calls since have allowed
    inexact: set = field(default_factory=set)  # versions that may have drawn from its old KV
    scored: tuple = None  # the prompt and tokens of a score
    served: dict = None  # a named policy's models, by version


async def read(engine, prompt, params, request_id, streams):
    if not streams:
        return await engine.generate([prompt], params, [request_id])
    samples = [Sample(request_id=request_id, prompt_index=0, prompt_ids=prompt, seed=0) for _ in range(params.n)]
    async for delta in engine.stream([prompt], params, [request_id]):
        assert not samples[delta.index].finish_reason, "answered twice"
        samples[delta.index].add(delta)
    return samples


async def play_agent(engine, params, path):
    """Returns the turns of a recorded agent as samples, and why any are missing."""
    messages = [{"role": "user", "content": "12"}]
    async with engine.record(params) as recording, aiohttp.ClientSession() as http:
        for _ in range(2):
            body = {"input" if path == "/responses" else "messages": messages}
            async with http.post(
                recording.base_url + path, json=body, headers={"X-Api-Key": recording.api_key}
            ) as sent:
                if not sent.ok:
                    break
            messages = (await recording.episodes())[-1].messages + messages[:1]
            messages = [{"role": message["role"], "content": message["content"]} for message in messages]
        episodes = await recording.episodes()
    samples = []
    for episode in episodes:
        drawn = [at for at, is_drawn in enumerate(episode.loss_mask) if is_drawn]
        for turn, start in zip(episode.turns, drawn[::30], strict=True):
            prompt_ids = episode.prompt_ids + episode.token_ids[:start]
            samples.append(Sample(request_id="", prompt_index=0, prompt_ids=prompt_ids, seed=0))
            samples[-1].add(turn)
    assert len(episodes) <= 1 and (len(samples) == 2) != bool(recording.failures)
    return samples, recording.failures


class Calls(RuleBasedStateMachine):
    def __init__(self, loop, engine, folder, models, seen):
        super().__init__()
        self.loop, self.engine, self.folder, self.models, self.seen = loop, engine, folder, models, seen
        self.requests, self.served, self.version, self.open = [], {0: models[0]}, 0, None
        self.named = {}  # each named policy's models by version, the current one last
        self.paused, self.asleep, self.has_weights = False, False, True
        self.replicas = len(self.call(engine.status()).replicas) or 1
        self.staging = self.call(engine.update_weights(models[0], version=0)).staged

    def call(self, awaitable):
        return self.loop.run_until_complete(asyncio.wait_for(awaitable, 30))

    def allow(self, *endings, also_scores=True, among=None):
        for request in self.requests if among is None else among:
            if not request.task.done() and (also_scores or not request.scored):
                request.endings.update(endings)

    @rule(calls=CALLS)
    def generate(self, calls):
        for prompt, params, streams in calls:
            self.seen["requests"] += 1
            request = Request(str(self.seen["requests"]), params, self.version)
            request.task = self.loop.create_task(read(self.engine, prompt, params, request.id, streams))
            request.endings.update(() if self.has_weights else ["refused", "error"])
            self.requests.append(request)
        self.call(asyncio.sleep(0.002))

    @rule(prompt=st.sampled_from(PROMPTS), params=PARAMS, length=st.sampled_from([250, 1, 40]))
    def score(self, prompt, params, length):
        self.seen["requests"] += 1
        request = Request(str(self.seen["requests"]), params, self.version, scored=(prompt, (PROMPTS[1] * 4)[:length]))
        request.task = self.loop.create_task(self.engine.score([request.scored], params, [request.id]))
        request.endings.update(() if self.has_weights else ["refused", "error"])
        self.requests.append(request)
        self.call(asyncio.sleep(0.002))

    def requests_of(self, policy):
        return [request for request in self.requests if request.params.policy == policy]

    @rule(calls=CALLS, name=NAMES)
    def generate_with_a_named_policy(self, calls, name):
        if name not in self.named and not self.open:
            self.name_a_policy(name, None, "recompute")
        if name in self.named:
            self.generate([(prompt, replace(params, policy=name), streams) for prompt, params, streams in calls])
            for request in self.requests[-len(calls) :]:
                request.served = self.named[name]
                request.first_version = list(request.served)[-1]

    @precondition(lambda self: not self.open)
    @rule(name=NAMES, which=st.sampled_from([None, 0, 1, 2, 3]), mode=MODES)
    def name_a_policy(self, name, which, mode):
        """Takes a snapshot or sends a model. No version repeats under one name, so each token can be checked."""
        last = max(self.named.get(name, [-1]))
        if which is None and last < self.version:
            version, model, step = self.version, self.served[self.version], self.engine.snapshot(name, in_flight=mode)
        else:
            version, model = last + 1, self.models[which or 0]
            step = self.engine.update_weights(model, version=version, in_flight=mode, policy=name)
        if not self.has_weights:
            self.allow_ending_without_weights()
            with pytest.raises(InvalidState, match="complete sync"):
                self.call(step)
        elif self.attempt(step, mode, name):
            self.named.setdefault(name, {})[version] = model
            for request in self.requests_of(name) if mode == "keep" else ():
                request.inexact.add(version)

    @precondition(lambda self: not self.open)
    @rule(name=NAMES)
    def drop_a_policy(self, name):
        if self.named.pop(name, None):
            self.allow("error", "dropped", among=self.requests_of(name))
            self.call(self.engine.drop_policy(name))
        else:
            with pytest.raises(InvalidRequest, match="does not exist"):
                self.call(self.engine.drop_policy(name))

    @rule(params=PARAMS, path=st.sampled_from(["/chat/completions", "/responses", "/messages"]))
    def record_an_agent(self, params, path):
        params = SamplingParams(max_tokens=30, ignore_eos=True, temperature=params.temperature, seed=params.seed)
        request = Request("recorded", params, self.version)
        request.task = self.loop.create_task(play_agent(self.engine, params, path))
        request.endings.update(() if self.has_weights else ["refused", "error"])
        self.requests.append(request)

    @initialize(calls=CALLS, stays_busy=st.sampled_from([True, True, False]))
    def start(self, calls, stays_busy):
        self.stays_busy = stays_busy
        self.record_an_agent(calls[0][1], "/chat/completions")
        self.generate(calls)
        self.sync_models_and_adapters([(1, "recompute", "ipc")])  # later ones often find it paused or asleep

    @invariant()
    def keep_busy(self):
        """A tiny model is so quick that most calls would otherwise find it idle."""
        num_generating = sum(not (request.task.done() or request.scored) for request in self.requests)
        if self.stays_busy and num_generating < 2 * self.replicas:
            params = SamplingParams(n=3, max_tokens=300, ignore_eos=True, seed=len(self.requests))
            self.generate([(prompt, params, True) for prompt in PROMPTS[1 : 1 + self.replicas]])

    @rule(how=st.sampled_from(["one", "leave", "all"]), age=st.integers(0, 3))
    def abort(self, how, age):
        request = self.requests[~age % len(self.requests)]
        if how == "leave":
            request.task.cancel()
        else:
            self.allow("abort") if how == "all" else request.endings.add("abort")
            self.call(self.engine.abort(None if how == "all" else [request.id]))

    @rule()
    def reuse_a_running_id(self):
        if self.has_weights and not self.open:
            self.call(self.ask_twice(f"twice {self.seen['requests']}"))

    async def ask_twice(self, request_id):
        self.seen["requests"] += 1
        await self.engine.pause()
        first = asyncio.create_task(self.engine.generate(PROMPTS[:1], SamplingParams(max_tokens=1), [request_id]))
        second = asyncio.create_task(self.engine.generate(PROMPTS[1:2], SamplingParams(max_tokens=1), [request_id]))
        (refused,), (accepted,) = await asyncio.wait([first, second], return_when=asyncio.FIRST_COMPLETED)
        assert isinstance(refused.exception(), InvalidRequest) and "still running" in str(refused.exception())
        await self.engine.abort([request_id])
        assert (await accepted)[0].finish_reason == "abort"
        if not self.paused:
            await self.engine.resume()

    @rule()
    def pause(self):
        self.call(self.engine.pause())
        self.paused = True

    @rule()
    def flush_cache(self):
        self.call(self.engine.flush_cache())

    @rule(discard=st.sampled_from([False, True, False]))
    def sleep(self, discard):
        if self.open and self.open[0]:
            with pytest.raises(InvalidState, match="during a sync"):
                self.call(self.engine.sleep(discard))
            return
        self.call(self.engine.sleep(discard))
        self.asleep, self.has_weights = True, self.has_weights and not discard
        self.allow(*["refused"] * discard)

    @rule(what=st.sampled_from(["both", "resume", "wake", "weights only"]))
    def go_on(self, what):
        if what in ("both", "resume"):
            self.call(self.engine.resume())
            self.paused = False
        if what != "resume":
            self.call(self.engine.wake(weights_only=what == "weights only"))
            self.asleep &= what == "weights only"

    def attempt(self, step, mode, policy=None):
        """Whether a step of a sync was taken. Only `wait` may be refused, and only if its samples cannot advance."""
        self.allow(*["abort"] * (mode == "abort"), also_scores=False, among=self.requests_of(policy))
        try:
            self.call(step)
        except InvalidState as error:
            assert mode == "wait" and "cannot finish" in str(error)
            assert self.paused or self.asleep or not self.has_weights
            self.allow_ending_without_weights()
            return False
        return True

    def allow_ending_without_weights(self):
        """A sync has failed. If that leaves no weights, samples end as soon as the engine is awake and not paused."""
        if not self.has_weights:
            self.allow("error", "refused")

    def commit(self, step, model, mode):
        if self.attempt(step, mode):
            self.version, self.has_weights = self.version + 1, True
            self.served[self.version] = model
            self.seen[f"{mode} syncs"] += 1
            for request in self.requests_of(None) if mode == "keep" else ():
                request.inexact.add(self.version)
            if mode == "keep" and not (self.paused or self.asleep):  # a new request must not find the KV that was kept
                self.generate([(prompt, SamplingParams(max_tokens=1, ignore_eos=True), False) for prompt in PROMPTS])
                self.call(self.requests[-1].task)

    def fail(self, step):
        """Only a sync that writes in place may cost the weights."""
        self.allow(*["error", "refused"] * (not self.staging or not self.has_weights))
        with suppress(SyncError):
            assert not step()
        has_weights = self.call(self.engine.status()).has_weights
        assert has_weights == self.has_weights or (self.has_weights and not self.staging)
        self.has_weights = has_weights
        self.allow_ending_without_weights()

    @precondition(lambda self: not self.open)
    @rule(syncs=st.lists(st.tuples(st.integers(0, 3), MODES, TRANSPORTS), min_size=1, max_size=4))
    def sync_models_and_adapters(self, syncs):
        for which, mode, transport in syncs:
            model = self.models[which - (self.models[which] is self.served[self.version])]
            self.keep_busy()
            self.commit(self.engine.update_weights(model, in_flight=mode, transport=transport), model, mode)

    @precondition(lambda self: not self.open)
    @rule(mode=MODES)
    def sync_from_disk(self, mode):
        self.commit(self.engine.update_weights_from_disk(self.folder, in_flight=mode), self.models[0], mode)

    @precondition(lambda self: not self.open)
    @rule(mode=MODES)
    def sync_one_tensor(self, mode):
        model = copy.deepcopy(self.served[self.version])
        (norm,) = (tensor for name, tensor in model.state_dict().items() if name.endswith(NORM))
        step = self.engine.update_weights_from_tensor({NORM: norm.neg_()}, in_flight=mode)
        if self.has_weights:
            self.commit(step, model, mode)
        else:
            with pytest.raises(InvalidState, match="complete sync"):
                self.call(step)

    @precondition(lambda self: not self.open)
    @rule(fault=st.sampled_from(list(FAULTS)), mode=MODES, transport=TRANSPORTS)
    def fail_to_sync(self, fault, mode, transport):
        tensors = iter(FAULTS[fault](list(self.models[1].state_dict().items())))
        step = self.engine.update_weights(tensors, in_flight=mode, transport=transport)
        self.fail(lambda: self.attempt(step, mode))

    @precondition(lambda self: not self.open)
    @rule(which=st.integers(0, 1), mode=MODES, transport=TRANSPORTS)
    def begin_a_sync(self, which, mode, transport):
        """Other calls now come in the middle of it."""
        sync = self.engine.sync(in_flight=mode, transport=transport)
        # A refused one counts as open too: which rules may follow must not depend on timing.
        self.open = (sync if self.attempt(sync.__aenter__(), mode) else None, self.models[which], mode)
        if self.open[0]:
            self.call(sync.put_all(self.models[which]))

    @precondition(lambda self: self.open)
    @rule(commits=st.booleans())
    def end_the_sync(self, commits):
        (sync, model, mode), self.open = self.open, None
        if sync and commits:
            self.commit(sync.__aexit__(None, None, None), model, mode)
        elif sync:
            self.fail(lambda: self.call(sync.__aexit__(KeyError, KeyError("the trainer's own mistake"), None)))

    @invariant()
    def status_is_as_expected_and_no_page_is_leaked(self):
        status = self.call(self.engine.status())
        assert (status.version, status.paused, status.asleep) == (self.version, self.paused, self.asleep)
        assert self.open or (status.has_weights, status.halted_for_sync) == (self.has_weights, False)
        assert status.running or not status.kv_tokens_used
        versions = {name: list(served)[-1] for name, served in self.named.items()}
        assert {name: policy.version for name, policy in status.policies.items()} == versions
        if self.staging:  # a failed sync in place may cost only some replicas their weights
            assert {(each.state, each.version) for each in status.replicas} <= {("serving", self.version)}
        if status.running:
            self.seen["busy"] += 1
            self.seen["samples wait for KV"] += status.waiting > 0 and status.running < status.max_running

    def teardown(self):
        if self.open:
            self.end_the_sync(commits=True)
        self.go_on("both")
        self.sync_models_and_adapters([(which, "recompute", "ipc") for which in (1, 0)])  # it may have no weights
        outcomes = self.call(asyncio.gather(*(r.task for r in self.requests), return_exceptions=True))
        for name in self.named:
            self.call(self.engine.drop_policy(name))
        for request, outcome in zip(self.requests, outcomes, strict=True):
            if request.scored and not request.task.cancelled():
                self.check_score(request, outcome)
            elif isinstance(outcome, list):
                assert len(outcome) == request.params.n
                self.check(request, outcome)
            elif isinstance(outcome, InvalidRequest) and "dropped" in request.endings:  # before the request arrived
                assert "does not exist" in str(outcome)
            elif isinstance(outcome, tuple):
                turns, failures = outcome
                assert not failures or request.endings != {"length"}, failures
                self.seen["recorded turns"] += len(turns)
                self.check(request, turns)
            elif not (request.task.cancelled() or (isinstance(outcome, InvalidState) and "refused" in request.endings)):
                raise outcome
        self.call(self.until_empty())

    async def until_empty(self):
        while (status := await self.engine.status()).running or status.waiting:
            await asyncio.sleep(0.001)
        assert status.kv_tokens_used == 0

    def check_score(self, request, outcome):
        if isinstance(outcome, RolloutError):
            causes = {"was aborted": "abort", "could not be scored": "error", "has no weights": "refused"}
            assert any(cause in str(outcome) and ending in request.endings for cause, ending in causes.items()), outcome
            return
        (score,) = outcome
        assert score.weight_version >= request.first_version
        assert_score_is_true(self.served[score.weight_version], request.scored, score, request.params)
        self.seen["scores"] += 1

    def check(self, request, samples):
        served = request.served or self.served
        for sample in samples:
            versions = sample.weight_versions
            assert sample.finish_reason in request.endings
            assert (sample.finish_reason == "length") == (len(sample.token_ids) == request.params.max_tokens)
            assert [request.first_version, *versions] == sorted([request.first_version, *versions])
            self.seen[sample.finish_reason] += 1
            allowed = None
            if request.params.regex:
                allowed = torch.zeros(len(versions), VOCAB, dtype=torch.bool)
                allowed[::2, 1:10] = allowed[1::2, 10:36] = True
                assert sample.loss_mask == [True] * len(versions) or not versions
                self.seen["constrained"] += 1
            assert len(sample.entropy or ()) == len(versions) * request.params.return_entropy
            for version in set(versions) - request.inexact:
                self.seen["rebuilt under other weights"] += served[version] is not served[versions[0]]
                self.seen["named"] += request.served is not None
                own = torch.tensor(versions) == version
                assert gaps(served[version], sample, request.params, allowed)[own].max() < 1e-3


ALONE = {"kv_cache_tokens": 640, "max_running": 8}
POOL = {"kv_cache_tokens": 384, "max_running": 8, "dp_size": 2}


@pytest.mark.parametrize(
    "setup",
    [
        pytest.param(ALONE | {"staging": True}, id="staged"),
        pytest.param(ALONE | {"staging": False}, id="in-place"),
        pytest.param(POOL | {"staging": True}, id="pool-staged"),
        pytest.param(POOL | {"staging": False}, id="pool-in-place", marks=pytest.mark.slow),
    ],
)
def test_any_order_of_calls_answers_each_request_once_and_truly(setup, device, tiny_folder, model, other, tmp_path):
    if device == "cuda" and torch.cuda.device_count() < setup.get("dp_size", 1):
        pytest.skip("needs a GPU for each replica")
    models = [model, other, adapted(tiny_model()), adapted(tiny_model(seed=1), r=3, target_modules=["v_proj"])]
    tokenizer = byte_tokenizer(DIGITS + LETTERS)
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}0{% endfor %}"
    options = {"device": device, "threads": 1, "tokenizer": saved(tokenizer, tmp_path)} | setup
    search = settings(
        max_examples=int(os.environ.get("ORDERS", 5)),
        stateful_step_count=40,
        phases=[Phase.generate],  # races do not shrink
        suppress_health_check=list(HealthCheck),
    )
    engine, seen = AsyncRolloutClient.launch(tiny_folder, **options), Counter()
    with asyncio.Runner() as runner:
        try:
            run_state_machine_as_test(
                lambda: Calls(runner.get_loop(), engine, tiny_folder, models, seen), settings=search
            )
            seen["preemptions"] = runner.run(engine.status()).preemptions
        finally:
            runner.run(engine.close())
    print(seen)
    assert all(seen[name] for name in ("length", "abort", "rebuilt under other weights", "preemptions"))
    assert seen["constrained"] and seen["named"] and seen["recorded turns"]
    if "dp_size" in setup:
        assert seen["samples wait for KV"] > seen["busy"] / 2


@pytest.mark.slow
def test_a_short_soak_loses_nothing():
    soak = ROOT / "benchmarks/soak.py"
    printed = output_of(sys.executable, soak, "--syncs", 40, "--requests", 100, "--tp-size", 2)
    assert "Nothing was lost" in printed and "rank 1, from the second quarter" in printed
