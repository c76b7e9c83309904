"""The scheduler against a model of KV memory, where each cell remembers the exact prefix that it was computed from."""

import itertools
import random
from unittest import mock

import msgspec
import numpy as np
import pytest
from support.mock_rank import NEVER, PAGE, Clairvoyant, Simulation

from rollout.protocol.outputs import Completion
from rollout.protocol.sampling_params import SamplingParams
from rollout.protocol.step import StepOutput, StepPlan, decode_array, encode_array
from rollout.protocol.worker import Request
from rollout.scheduler.config import SchedulerConfig
from rollout.scheduler.page_pool import PagePool
from rollout.scheduler.scheduler import Scheduler
from rollout.scheduler.speculation import Proposal


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("restart_length", [NEVER, 14])
def test_any_order_of_events_gives_every_sample_its_own_tokens(seed, restart_length):
    rng = random.Random(f"{seed} {restart_length}")
    accepted = 0
    for _ in range(30):
        running = rng.randint(1, 8)
        step_tokens = running + rng.choice([0, 3, 30])
        run = Simulation(rng.choice([7, 12, 40]), running, step_tokens, Clairvoyant(rng, running), restart_length)
        stem = [rng.randrange(3) for _ in range(20)]
        for _ in range(80):
            event = rng.random()
            if event < 0.2:
                prompt = stem[: rng.randint(1, 20)] + [rng.randrange(2)] * rng.randrange(3)
                options = {"prompt_logprobs": True, "prompt_logprobs_start": rng.randrange(20)} if event < 0.04 else {}
                run.submit(prompt, n=rng.randint(1, 4), max_tokens=rng.randint(1, 25), **options)
                for _ in range(rng.choice([0, 0, 0, 0, 0, 0, 1, 3])):
                    tokens = rng.choices(range(3), k=rng.randint(1, run.limits.max_model_len - len(prompt)))
                    run.score(prompt, tokens, repetition_penalty=rng.choice([1, 1, 2]))
            elif event < 0.24:
                run.collect(run.scheduler.end([rng.randrange(len(run.requests) + 1)], "abort"))
            elif event < 0.28:
                run.sync(keep=event < 0.26)
            elif event < 0.32 and run.limits.pages == 40:
                run.use_pages(range(rng.randrange(15), rng.randint(26, 40)))
            elif run.scheduler.has_work:
                run.step()
        run.drain()
        accepted += run.scheduler.counters.accepted_tokens
    assert accepted > 40


@pytest.mark.parametrize("length", [1, 4, 5, 6, 23, 33])
@pytest.mark.parametrize("separately", [False, True])
def test_a_group_computes_and_stores_its_prompt_once(length, separately):
    run = Simulation()
    for _ in range(8 if separately else 1):
        run.submit(list(range(length)), n=1 if separately else 8, max_tokens=4, ignore_eos=True)
    while run.scheduler.num_running < 8:
        run.step()
    assert run.scheduler.kv_tokens_used == ((length - 1) // PAGE + 8) * PAGE
    run.drain()
    assert run.scheduler.counters.computed_tokens == length - 1 + 8 * 4


def test_a_long_prompt_that_is_scored_shares_its_steps_and_is_still_computed_once():
    run = Simulation(max_running=4)
    run.submit(list(range(33)), n=2, max_tokens=2, ignore_eos=True, prompt_logprobs=True)
    run.submit([7] * 30, max_tokens=1, prompt_logprobs=True)
    run.step()
    short = run.submit([5, 6, 7], max_tokens=2, ignore_eos=True)
    for _ in range(3):
        run.step()
    assert run.results[short].finish_reason == "length" and not run.results[0].token_ids
    run.drain()
    assert run.results[0].logprobs == list(range(-1, -33, -1))
    assert run.scheduler.counters.computed_tokens == (32 + 2 * 2) + 30 + (2 + 2)


def test_a_stream_of_short_requests_leaves_a_scored_prompt_its_share():
    run = Simulation(max_running=8)
    run.submit(list(range(36)), max_tokens=1, prompt_logprobs=True)
    for _ in range(18):
        run.submit([5, 6], n=4, max_tokens=20, ignore_eos=True)
        run.step()
    assert run.results[0].finish_reason
    run.drain()


def test_rows_of_equal_prompts_are_adjacent_however_they_arrived():
    run = Simulation(step_tokens=64)
    for index in range(6):
        run.submit([index % 2] * 9, max_tokens=3, ignore_eos=True)
    run.step()
    first_pages = [run.tables[slot, 0] for slot in run.step().slots]
    assert first_pages == [first_pages[0]] * 3 + [first_pages[-1]] * 3


@pytest.mark.parametrize("seed", range(5))
def test_rows_that_share_a_page_are_adjacent_at_every_level_as_episodes_come_and_go(seed):
    rng = random.Random(seed)
    run = Simulation(pages=400, max_running=24, step_tokens=64)
    widest = 0
    for _ in range(60):
        system, task, turn = rng.randrange(2), rng.randrange(3), rng.randrange(99)
        run.submit([system] * 8 + [task] * 8 + [turn] * rng.randint(1, 6), max_tokens=15, ignore_eos=True)
        step = run.step()
        new_slots = {new.slot for new in step.new_sequences}
        decoding = [slot for slot in step.slots if slot not in new_slots]
        for index in range(4):
            pages = [run.tables[slot, index] for slot in decoding]
            assert len(list(itertools.groupby(pages))) == len(set(pages))
        widest = max(widest, len(decoding))
    assert widest > 12
    run.drain()


def test_groups_that_ran_longest_before_start_first_and_stay_together():
    def call(lengths, **params):
        first = len(run.requests)
        each = [SamplingParams(max_tokens=length, **params) for _, length in lengths]
        requests = [
            Request(first + i, [p], each[i], [first + i], [[]], set(), False) for i, (p, _) in enumerate(lengths)
        ]
        run.requests |= {request.first_id: (request.prompt_ids, request.params) for request in requests}
        run.results |= {request.first_id: Completion() for request in requests}
        run.scheduler.add(requests)
        order = [run.requests[new.seed][0][0] for new in run.step().new_sequences]
        run.drain()
        return order

    run = Simulation()
    assert call([(1, 3), (2, 9), (3, 20), (1, 12)], ignore_eos=True) == [3, 1, 1, 2]
    assert call([(2, 30), (4, 30), (1, 30), (3, 30), (5, 2)]) == [3, 4, 1, 2, 5]


def test_closed_admission_lets_queued_samples_finish_and_keeps_later_ones_out():
    run = Simulation(max_running=1)
    run.submit([1, 2], n=2, max_tokens=3, ignore_eos=True)
    run.scheduler.close_admission()
    run.submit([3, 4], max_tokens=3, ignore_eos=True)
    while run.scheduler.has_work:
        run.step()
    assert [len(result.token_ids) for result in run.results.values()] == [3, 3, 0]
    assert run.scheduler.num_waiting == 1
    run.scheduler.open_admission()
    run.drain()


def test_ending_all_finishes_running_and_waiting_samples_with_what_they_have():
    run = Simulation(max_running=1)
    run.submit([1, 2], n=2, max_tokens=9, ignore_eos=True)
    run.step()
    assert not run.scheduler.any_has_output()
    assert run.scheduler.lengths_of_running(only_with_output=True) == {}
    run.finish_steps(0)
    assert run.scheduler.any_has_output()
    assert run.scheduler.lengths_of_running(only_with_output=True) == {0: 3}
    deltas = run.scheduler.end_all("error", "why")
    assert [(len(each.token_ids), each.finish_reason, each.error) for each in deltas] == [
        (1, "error", "why"),
        (0, "error", "why"),
    ]
    assert not run.scheduler.has_work and run.scheduler.kv_tokens_used == 0


def test_a_sample_waits_for_its_next_token_until_it_advances_ends_or_lacks_pages():
    run = Simulation(pages=5)
    run.submit([1] * 9, max_tokens=7, ignore_eos=True)
    run.submit([2] * 9, max_tokens=7, ignore_eos=True)
    is_waiting = run.scheduler.is_waiting_for_next_token
    assert is_waiting(0, 9) and is_waiting(1, 9)
    run.step()
    assert is_waiting(0, 9) and not is_waiting(1, 9)
    run.finish_steps(0)
    assert not is_waiting(0, 9) and is_waiting(0, 10)
    run.scheduler.end([0], "abort")
    assert not is_waiting(0, 10)


def test_a_sample_that_waits_for_pages_is_looked_up_again_only_when_it_may_fit():
    run = Simulation(pages=12)
    run.submit([1] * 20, max_tokens=20, ignore_eos=True)
    run.submit([1] * 8 + [2] * 31, max_tokens=1, ignore_eos=True)
    with mock.patch.object(PagePool, "find", autospec=True, side_effect=PagePool.find) as find:
        for _ in range(3):
            run.step()
        assert find.called and run.scheduler.num_waiting == 1
        find.reset_mock()
        while not run.results[0].finish_reason:
            run.step()
        assert not find.called
    run.drain()


@pytest.mark.parametrize("sample_id", [0, 1])  # the second is streamed
def test_logits_that_are_not_finite_end_only_their_own_sample(sample_id):
    run = Simulation()
    for token in (1, 2):
        run.submit([token] * 3, max_tokens=6, ignore_eos=True)
    run.step()
    step = run.step()
    slot = next(slot for slot, seed in run.seeds.items() if seed == sample_id)
    run.unread[0].tokens[step.slots.tolist().index(slot)] = -1
    run.finish_steps(0)
    failed = run.results.pop(sample_id)
    assert (len(failed.token_ids), failed.finish_reason) == (1, "error") and "position 3" in failed.error
    run.drain()


def test_details_leave_in_parts_and_not_all_in_one_step():
    scheduler = Scheduler(SchedulerConfig(PAGE, pages=4096, max_model_len=256, max_running=64, step_tokens=256))
    params = SamplingParams(n=64, max_tokens=200, top_logprobs=1)
    scheduler.add([Request(0, [1], params, list(range(64)), [[]] * 64, set(), False)])
    results = [Completion() for _ in range(64)]
    tokens_sent = []
    while step := scheduler.plan():
        positions = step.positions.tolist()
        top_logprobs = {index: {position: -1.0} for index, position in enumerate(positions)}
        _, outputs = scheduler.accept(StepOutput(positions, [-1.0] * 64, top_logprobs), 0, 0.01)
        tokens_sent.append(sum(len(delta.token_ids) for delta in outputs.deltas))
        for delta in outputs.deltas:
            results[delta.index].add(delta)
    assert max(tokens_sent[:-1]) <= 64 and tokens_sent[-1] <= 64 * 33
    for result in results:
        assert result.token_ids == list(range(200))
        assert result.top_logprobs == [{position: -1.0} for position in range(200)]


def test_a_plan_reaches_another_rank_unchanged():
    run = Simulation()
    run.submit([1] * 9, n=2, max_tokens=3)
    step = run.step()
    encoded = msgspec.msgpack.encode(step, enc_hook=encode_array)
    received = msgspec.msgpack.decode(encoded, type=StepPlan, dec_hook=decode_array)
    np.testing.assert_equal(msgspec.structs.asdict(received), msgspec.structs.asdict(step))


def test_a_later_turn_finds_every_full_page_of_the_turn_before():
    run = Simulation()
    run.submit([1] * 6, max_tokens=11, ignore_eos=True)
    run.drain()
    run.submit([1] * 6 + run.results[0].token_ids + [2], max_tokens=1)
    run.drain()
    assert run.scheduler.counters.computed_tokens == 16 + 2


def test_a_sample_that_outgrows_the_restart_length_is_computed_again_once():
    run = Simulation(restart_length=8)
    run.submit([1] * 6, max_tokens=10, ignore_eos=True)
    run.drain()
    assert run.scheduler.counters.computed_tokens == 8 + 15
    assert run.scheduler.counters.preemptions == 0


@pytest.mark.parametrize("period", [1, 2, 3])
def test_samples_advance_however_often_another_policy_is_committed_within_a_round(period):
    drafter = Clairvoyant(random.Random(0), 8)
    drafter.propose = lambda *_: Proposal([], 6)
    run = Simulation(drafter=drafter)
    run.submit([1, 2, 3], max_tokens=30, ignore_eos=True)
    for number in range(24):
        run.step()
        if number % period == 0:
            run.finish_steps(0)
            run.scheduler.note_commit("reference", 1, number, keeps_kv=True)
    assert run.num_draft_steps > 6 and run.scheduler.counters.generated_tokens >= 12
    run.drain()
