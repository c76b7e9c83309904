"""The engine loop and its weight updater, on the real scheduler with mock ranks and a mock frontend."""

import dataclasses
import random
from collections import deque

import msgspec
import pytest

from rollout.protocol import worker as messages
from rollout.protocol.errors import InvalidState, SyncError
from rollout.protocol.executor import (
    AbortWrite,
    BeginWrite,
    CommitWrite,
    GrowIfAlone,
    LendPages,
    ReleaseMemory,
    RestoreMemory,
    StageApart,
)
from rollout.protocol.outputs import Completion, ModelInfo
from rollout.protocol.sampling_params import SamplingParams
from rollout.protocol.step import StepOutput
from rollout.scheduler.config import SchedulerConfig
from rollout.scheduler.scheduler import Scheduler
from rollout.worker.core import EngineCore

POLICIES = ["recompute", "keep", "wait", "abort"]


class Yield(Exception):
    """Leaves the engine's endless loop."""


class Rig:
    """Stands in for an engine core's inbox, executor and link to the frontend."""

    def __init__(self, staging=True, **cache_sizes):
        sizes = dict.fromkeys(["tp_size", "max_running", "threads", "vocab_size", "max_model_len"], 1)
        names = dict.fromkeys(["model", "implementation", "device", "dtype", "compute_dtype"], "")
        info = ModelInfo(**sizes, **names, mixture_layers=0, kv_cache_tokens=1, staging=staging, timeout=1)
        limits = SchedulerConfig(page_tokens=4, pages=64, max_model_len=64, max_running=4, step_tokens=16)
        limits = dataclasses.replace(limits, **cache_sizes)
        self.core = EngineCore(info, Scheduler(limits), self, self)
        self.inbox = deque()
        self.turns_left = 0
        self.pending_steps = deque()
        self.changes = []
        self.is_written_in_place = False
        self.has_room = True
        self.num_calls = 0
        self.replies = {}
        self.samples = []
        self.prompts = {}
        self.ask(begin())
        self.ask(commit(version=0, epoch=0))

    # As the inbox

    def get(self, _option):
        self.turns_left -= 1
        if self.turns_left < 0:
            raise Yield
        return len(self.inbox)

    def recv(self):
        if not self.inbox:
            raise Yield
        return self.inbox.popleft()

    # As the executor

    def launch(self, step):
        assert not self.is_written_in_place
        self.pending_steps.append(step)

    def collect(self):
        num_outputs = len(self.pending_steps.popleft().output_sources)
        return StepOutput([1] * num_outputs, [0.0] * num_outputs)

    def measure_change(self):
        return None

    def apply_between_steps(self, change):
        assert not self.pending_steps
        if isinstance(change, BeginWrite) and not self.has_room:
            raise InvalidState("no room")
        self.changes.append(change)
        is_half_written = self.is_written_in_place and isinstance(change, AbortWrite)
        self.is_written_in_place = isinstance(change, BeginWrite) and not change.staged
        return not is_half_written

    # As the link

    def reply(self, call, value=None):
        assert call not in self.replies
        self.replies[call] = value

    def send(self, outputs):
        for index, token, logprob in zip(outputs.sample_ids, outputs.token_ids, outputs.logprobs, strict=True):
            self.samples[index].add(
                Completion(token_ids=[token], logprobs=[logprob], weight_versions=[outputs.version])
            )
        for delta in outputs.deltas:
            self.samples[delta.index].add(delta)

    # For the tests

    def run(self, turns=1000):
        self.turns_left = turns
        with pytest.raises(Yield):
            self.core.run(self)

    def post(self, message):
        """Has the loop take a message, and returns the number of its reply."""
        self.num_calls += 1
        message.call = self.num_calls
        self.inbox.append(msgspec.msgpack.encode(message))
        self.run(turns=1)
        return message.call

    def wait_for(self, call):
        for _ in range(1000):
            if call in self.replies:
                return self.replies[call]
            self.run(turns=1)
        pytest.fail("the call was never answered")

    def ask(self, message):
        return self.wait_for(self.post(message))

    def status(self):
        return self.ask(messages.GetStatus())

    def prompt(self):
        return [5, 6, 7]

    def submit(self, max_tokens=20, policy=None):
        """Returns the new sample, or the error that refused it."""
        sample_id = len(self.samples)
        self.prompts[sample_id] = self.prompt()
        self.samples.append(Completion())
        params = SamplingParams(max_tokens=max_tokens, policy=policy)
        request = messages.Request(sample_id, self.prompts[sample_id], params, [0], [[]], set(), streamed=True)
        if error := self.ask(messages.Submit([request], refuse_if_asleep=False, least_epoch=0)):
            self.samples.pop()
            return error
        return self.samples[-1]

    def start_sample(self):
        sample = self.submit()
        self.run(turns=4)
        assert sample.token_ids
        return sample


class GpuRig(Rig):
    """Its mock ranks have a KV cache that grows and lends pages, and check all that a step reads and writes there."""

    def __init__(self, staging=True, rng=None):
        self.rng = rng
        self.least_pages = 13 if staging else 8  # 6 are lent, and the longest sample takes 6 and a fork
        self.num_kv_pages = self.least_pages
        self.is_asleep = False
        self.num_lent_pages = 0
        self.cells = {}  # by (page, offset): the tokens up to there
        self.tables = {}  # by (slot, index): a page
        self.drawn = []
        self.num_moves = 0
        super().__init__(staging, pages=20, max_model_len=24, least_pages=self.least_pages, staging_pages=6)

    def launch(self, step):
        super().launch(step)
        self.tables |= {(slot, index): page for slot, index, page in step.new_pages.tolist()}
        prefixes = []
        for slot, position, token in zip(step.slots, step.positions, step.tokens.tolist(), strict=True):
            earlier = [self.cells[self.cell(slot, each)] for each in range(position)]
            before = earlier[-1] if earlier else ()
            assert earlier == [before[: length + 1] for length in range(position)]
            prefixes.append((*before, token if token >= 0 else self.drawn[-1 - token]))
            self.cells[self.cell(slot, position)] = prefixes[-1]
        for source, target in step.page_copies:
            assert self.num_lent_pages <= target < self.num_kv_pages
            self.cells |= {(target, offset): self.cells.get((source, offset)) for offset in range(4)}
            self.num_moves += not len(step.tokens)
        self.drawn = [next_token(prefixes[row]) for row in step.output_sources]
        self.pending_steps[-1] = self.drawn

    def cell(self, slot, position):
        page = self.tables[slot, position // 4]
        assert self.num_lent_pages <= page < self.num_kv_pages
        return page, position % 4

    def collect(self):
        drawn = self.pending_steps.popleft()
        return StepOutput(drawn, [0.0] * len(drawn))

    def apply_between_steps(self, change):
        match change:
            case ReleaseMemory():
                self.is_asleep = True
                self.num_kv_pages = 0
                self.cells = {}
            case GrowIfAlone() | RestoreMemory(weights_only=False) if self.is_asleep or change == GrowIfAlone():
                self.is_asleep = False
                self.num_kv_pages = self.rng.randint(self.least_pages, 20) if self.rng else self.least_pages
            case BeginWrite(staged=True):
                assert max(self.num_kv_pages, self.least_pages) >= 13
                return True  # here it is the loan that may find no room
            case LendPages() if self.is_asleep and not self.has_room:
                raise InvalidState("no room")
            case LendPages():
                self.num_lent_pages = 6
                self.cells = {cell: tokens for cell, tokens in self.cells.items() if cell[0] >= 6}
            case StageApart(names=["large"]):
                raise InvalidState("too large")
            case CommitWrite() | AbortWrite():
                self.num_lent_pages = 0
        return super().apply_between_steps(change)

    def prompt(self):
        return [5, 6, 7, 8, 9][: 1 + len(self.samples) % 3 * 2] + [len(self.samples) // 4] * 4

    def send(self, outputs):
        super().send(outputs)
        for index in [*outputs.sample_ids, *(delta.index for delta in outputs.deltas)]:
            *earlier, last = self.prompts[index] + self.samples[index].token_ids
            assert not self.samples[index].token_ids or last == next_token(tuple(earlier))


def next_token(prefix):
    return hash(prefix) % 1000


def begin(in_flight="recompute", partial=False, after_epoch=None):
    return messages.BeginSync(in_flight, partial, is_first=False, after_epoch=after_epoch, lora_ranks={})


def commit(version=None, epoch=1):
    return messages.CommitSync(version, epoch, {"weight": epoch}, in_flight=None)


@pytest.mark.parametrize("staging", [True, False])
@pytest.mark.parametrize(
    ("policy", "reason", "versions"),
    [("recompute", "length", {0, 1}), ("keep", "length", {0, 1}), ("wait", "length", {0}), ("abort", "abort", {0})],
)
def test_the_policy_decides_what_becomes_of_a_running_sample(staging, policy, reason, versions):
    rig = Rig(staging)
    sample = rig.start_sample()
    rig.ask(begin(policy))
    assert rig.status().halted_for_sync != staging
    committed = rig.ask(commit())
    rig.run()
    assert (committed.version, committed.staged) == (1, staging)
    assert (sample.finish_reason, set(sample.weight_versions)) == (reason, versions)


def test_a_commit_is_answered_only_once_its_interrupted_samples_have_advanced():
    rig = Rig()
    sample = rig.start_sample()
    rig.ask(begin())
    call = rig.post(commit())
    assert call not in rig.replies
    rig.wait_for(call)
    assert sample.weight_versions[-1] == 1


def test_an_abort_that_comes_after_the_commit_leaves_it_and_hastens_its_reply():
    rig = Rig()
    rig.start_sample()
    rig.ask(begin())
    call = rig.post(commit())
    rig.post(messages.AbortSync())
    assert rig.replies[call] == messages.Committed(version=1, staged=True, stall_seconds=0)
    assert AbortWrite() not in rig.changes


def test_prepare_waits_for_earlier_samples_and_keeps_later_ones_for_the_new_weights():
    rig = Rig()
    earlier = rig.start_sample()
    rig.ask(begin())
    call = rig.post(messages.PrepareSync())
    later = rig.submit()
    rig.wait_for(call)
    rig.run()
    assert earlier.finish_reason and not later.token_ids and rig.status().halted_for_sync
    rig.ask(commit())
    rig.run()
    assert set(later.weight_versions) == {1}


@pytest.mark.parametrize("staging", [True, False])
def test_a_sync_waits_only_for_the_samples_of_its_own_policy(staging):
    rig = Rig(staging)
    rig.ask(msgspec.structs.replace(begin(), policy="reference"))
    rig.ask(commit())
    of_reference = rig.submit(max_tokens=50, policy="reference")
    live = rig.submit(max_tokens=5)
    rig.ask(begin("wait"))
    rig.ask(commit())
    assert live.finish_reason and not of_reference.finish_reason


def test_waiting_for_paused_samples_is_refused_and_an_abort_lets_new_samples_in_again():
    rig = Rig()
    rig.start_sample()
    rig.ask(messages.Pause())
    rig.ask(begin("wait"))
    assert "paused" in str(rig.ask(commit()))
    rig.ask(messages.AbortSync())
    rig.ask(messages.Resume())
    later = rig.submit()
    rig.run()
    assert later.finish_reason == "length" and rig.status().version == 0


def test_an_abort_answers_the_call_that_waits():
    rig = Rig(staging=False)
    rig.start_sample()
    call = rig.post(begin("wait"))
    rig.ask(messages.AbortSync())
    assert isinstance(rig.replies[call], SyncError) and rig.status().has_weights


def test_half_written_weights_end_the_waiting_samples_once_the_engine_is_resumed():
    rig = Rig(staging=False)
    sample = rig.start_sample()
    rig.ask(messages.Pause())
    rig.ask(begin())
    rig.ask(messages.AbortSync())
    assert sample.finish_reason is None
    rig.ask(messages.Resume())
    assert sample.finish_reason == "error"
    assert isinstance(rig.submit(), InvalidState)
    assert "complete sync" in str(rig.ask(begin(partial=True)))
    rig.ask(messages.Sleep(discard_weights=False))
    assert rig.changes[-1] == ReleaseMemory(keep_weights=False)


def test_a_sync_that_was_counted_from_an_older_epoch_is_refused():
    rig = Rig()
    rig.ask(begin())
    rig.ask(commit(epoch=5))
    assert isinstance(rig.ask(begin(after_epoch=4)), InvalidState) and not rig.status().syncing


def test_halts_nest():
    rig = Rig()
    for message in (messages.HaltSteps(), messages.HaltSteps(), messages.ReleaseSteps()):
        rig.ask(message)
    sample = rig.submit()
    rig.run()
    assert not sample.token_ids
    rig.ask(messages.ReleaseSteps())
    rig.run()
    assert sample.finish_reason == "length"


def test_a_loan_moves_the_pages_of_samples_that_fit_and_an_abort_returns_it():
    rig = GpuRig()
    sample = rig.start_sample()
    rig.ask(begin("keep"))
    rig.run(turns=2)
    rig.ask(messages.AbortSync())
    others = [rig.submit(max_tokens=4) for _ in range(2)]
    rig.run(turns=1)
    assert rig.status().running == 3 and rig.status().kv_tokens_used > 7 * 4
    rig.run()
    assert rig.num_moves and rig.status().preemptions == 0
    assert {each.finish_reason for each in (sample, *others)} == {"length"}


@pytest.mark.parametrize("policy", POLICIES[:3])
def test_samples_that_do_not_fit_beside_a_loan_are_preempted_and_still_reach_the_longest_length(policy):
    rig = GpuRig()
    samples = [rig.submit() for _ in range(3)]
    rig.run(turns=6)
    assert rig.status().kv_tokens_used > 7 * 4 and rig.status().preemptions == 0
    rig.ask(begin(policy))
    assert rig.status().preemptions > 0
    assert rig.ask(commit()).staged
    rig.run()
    assert [len(rig.prompts[index] + each.token_ids) for index, each in enumerate(samples)] == [24] * 3
    assert (1 in samples[-1].weight_versions) == (policy != "wait")


@pytest.mark.parametrize(("names", "borrows"), [([], False), (["small"], False), (["large"], True), (None, True)])
def test_a_sync_that_announces_its_tensors_borrows_only_for_large_ones(names, borrows):
    rig = GpuRig()
    rig.ask(msgspec.structs.replace(begin(), stages_later=True))
    assert not rig.num_lent_pages
    assert rig.ask(messages.StageWeights(names)) is None
    assert bool(rig.num_lent_pages) == borrows
    assert "only once" in str(rig.ask(messages.StageWeights(None)))


def disturb(rig, rng):
    """Does a few of the things that callers may do at any point of a sync."""
    for _ in range(rng.randrange(3)):
        rig.submit(max_tokens=rng.randrange(1, 12))
        rig.run(turns=rng.randrange(4))
        choices = [messages.Pause(), messages.Resume(), messages.Sleep(rng.random() < 0.3), messages.Wake(False)]
        rig.ask(rng.choice([*choices, messages.Resume(), messages.Wake(False), messages.FlushCache()]))


def random_sync(rig, rng, epoch):
    """Leads a sync as the frontend would, aborting it now and then. Returns whether it was committed."""
    verbs = [begin(rng.choice(POLICIES), partial=rng.random() < 0.2), commit(epoch=epoch)]
    if rng.random() < 0.3:
        verbs.insert(1, messages.PrepareSync())
    if rng.random() < 0.3:
        verbs[0].stages_later = True
        verbs.insert(1, messages.StageWeights(rng.choice([None, [], ["small"], ["large"]])))
    rig.has_room = rng.random() < 0.9
    for verb in verbs:
        call = rig.post(verb)
        disturb(rig, rng)
        if rng.random() < 0.15 or isinstance(rig.wait_for(call), Exception):
            rig.ask(messages.AbortSync())
            break
    return isinstance(rig.wait_for(call), messages.Committed)


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("seed", range(40))
def test_in_any_order_each_call_is_answered_once_and_each_sample_ends(seed, on_gpu):
    rng = random.Random(seed)
    rig = GpuRig(staging=seed % 2 == 0, rng=rng) if on_gpu else Rig(staging=seed % 2 == 0)
    num_commits = 0
    for epoch in range(1, 12):
        disturb(rig, rng)
        if random_sync(rig, rng, epoch):
            num_commits += 1
        status = rig.status()
        assert (status.version, status.syncing, status.halted_for_sync) == (num_commits, False, False)
    rig.has_room = True
    for message in (begin(), commit(epoch=99), messages.Wake(False), messages.Resume()):
        rig.ask(message)
    rig.run(turns=10_000)
    assert len(rig.replies) == rig.num_calls
    for sample in rig.samples:
        assert sample.finish_reason and sample.weight_versions == sorted(sample.weight_versions)
