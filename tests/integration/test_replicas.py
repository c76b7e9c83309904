"""Several engines as one."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from support import (
    LONG,
    PROMPTS,
    advance,
    assert_serves,
    bits,
    free_port,
    gaps,
    generating,
    ranks_under,
    saved,
    serving,
    wait_until,
)
from support.score_checks import assert_scores_truth

from rollout import Engine, EngineUnavailable, InvalidRequest, InvalidState, SamplingParams, SyncError
from trainer_bridge import RolloutClient

LOAD = SamplingParams(n=2, max_tokens=1500, ignore_eos=True, seed=5)


def states(engine):
    return [replica.state for replica in engine.status().replicas]


def statuses(servers):
    return [server.alone.status() for server in servers]


@contextmanager
def replica(folder, *flags):
    with serving(folder, "--device", "cpu", "--max-running", 4, *flags) as server, RolloutClient(server.url) as alone:
        server.alone = alone
        yield server


@pytest.fixture(scope="module")
def pair(tiny_folder):
    with replica(tiny_folder) as first, replica(tiny_folder) as second:
        yield first, second


@pytest.fixture
def pool(pair, model):
    with RolloutClient([server.url for server in pair]) as client:
        client.update_weights(model, version=0)
        yield client


@pytest.mark.parametrize("transport", ["ipc", "broadcast", "http"])
def test_one_sync_updates_all_and_a_refused_one_none(pair, pool, model, other, transport):
    assert pool.update_weights(other, transport=transport).version == 1
    with pytest.raises(SyncError, match="Missing"):
        pool.update_weights(iter(list(model.named_parameters())[:5]), transport=transport)
    for server in pair:
        assert assert_serves(server.alone, other)[0].weight_versions[0] == 1


def test_a_group_stays_together_and_waiting_work_goes_to_the_first_that_is_free(pair, pool):
    def generated():
        return [server.alone.status().generated_tokens for server in pair]

    lengths = [3000, *[5] * 6]
    prompts = [[index + 1] * 40 for index in range(len(lengths)) for _ in range(4)]
    params = [SamplingParams(max_tokens=length, ignore_eos=True, seed=i) for length in lengths for i in range(4)]
    before, samples = generated(), pool.generate(prompts, params)
    assert sorted(now - then for now, then in zip(generated(), before, strict=True)) == [4 * 30, 4 * 3000]
    assert bits(samples) == bits(pair[0].alone.generate(prompts, params))


def test_scores_go_where_their_prompt_is_cached_and_whole_texts_are_spread(pair, pool, model):
    samples = pool.generate([[first] * 40 for first in range(3, 8)], SamplingParams(n=3, max_tokens=9, ignore_eos=True))
    before = pool.status().computed_tokens
    assert [score.logprobs for score in pool.score(samples[::-1])] == [sample.logprobs for sample in samples[::-1]]
    assert pool.status().computed_tokens - before == len(samples) * 9

    before = [status.computed_tokens for status in statuses(pair)]
    assert_scores_truth(pool, model, [([1], sample.token_ids) for sample in samples])
    assert all(status.computed_tokens > count for status, count in zip(statuses(pair), before, strict=True))


def test_pause_sleep_and_abort_reach_every_replica_and_the_queue(pair, pool):
    with generating(pool, [[i] for i in range(6)], SamplingParams(n=2, ignore_eos=True, seed=5)) as future:
        pool.pause()
        pool.sleep()
        assert all(server.alone.status().paused and server.alone.status().asleep for server in pair)
        pool.wake()
        pool.resume()
        advance(pool)
    assert [sample.finish_reason for sample in future.result()] == ["abort"] * 12


def test_a_killed_replica_loses_no_request_and_rejoins_at_the_current_version(pair, tiny_folder, model, other):
    with replica(tiny_folder) as doomed, RolloutClient([pair[0].url, doomed.url]) as pool:
        pool.update_weights(other, version=7)
        with generating(pool, params=LOAD) as future, ThreadPoolExecutor(1) as thread:
            wait_until(lambda: doomed.alone.status().generated_tokens)
            doomed.alone.pause()
            waiting = doomed.alone.status().waiting
            scoring = thread.submit(assert_scores_truth, pool, other, [([first, 5], [6, 7]) for first in range(9)])
            wait_until(lambda: doomed.alone.status().waiting > waiting or scoring.done())
            doomed.kill()
            samples = future.result()
            scoring.result()
        assert bits(samples) == bits(pair[0].alone.generate(PROMPTS, LOAD)) and states(pool) == ["serving", "down"]

        with replica(tiny_folder, "--port", doomed.url.rpartition(":")[2]) as returned:
            wait_until(lambda: states(pool) == ["serving", "stale"])
            assert_serves(pool, other, SamplingParams(n=4, max_tokens=5))
            assert returned.alone.status().generated_tokens == 0
            assert pool.update_weights(model, transport="broadcast").version == 8
            assert_serves(pool, model, SamplingParams(n=4, max_tokens=5))
            assert states(pool) == ["serving"] * 2 and returned.alone.status().generated_tokens


def test_an_ipc_sync_goes_on_without_a_replica_that_dies_in_it(pair, tiny_folder, other):
    with replica(tiny_folder) as doomed, RolloutClient([doomed.url, pair[0].url]) as pool:
        with pool.sync(version=9, transport="ipc") as sync:
            sync.put_all(other)
            for rank in ranks_under(doomed.pid):
                rank.kill()
            doomed.kill()
        assert assert_serves(pair[0].alone, other)[0].weight_versions[0] == 9


def test_a_sleep_spares_accepted_work_and_refuses_new_blocking_calls(pool):
    groups = pool.generate_as_completed([[i] for i in range(12)], SamplingParams(n=2, max_tokens=100, ignore_eos=True))
    next(groups)
    pool.sleep()
    with pytest.raises(InvalidState, match="asleep"):
        pool.generate(PROMPTS)
    pool.wake()
    assert len(list(groups)) == 11 and pool.generate(PROMPTS, SamplingParams(max_tokens=1))


def test_a_sleep_that_another_clients_sync_refuses_puts_none_to_sleep(pair, pool, model):
    with pair[1].alone.sync() as sync:
        with pytest.raises(InvalidState, match="during a sync"):
            pool.sleep(discard_weights=True)
        assert [(each.asleep, each.has_weights) for each in statuses(pair)] == [(False, True)] * 2
        sync.put_all(model)


def test_sleeps_that_race_with_syncs_reach_all_or_none(pair, pool, tiny_folder):
    with ThreadPoolExecutor(1) as thread:
        syncing = thread.submit(lambda: [pool.update_weights_from_disk(tiny_folder) for _ in range(15)])
        while not syncing.done():
            try:
                pool.sleep()
                is_asleep = True
            except InvalidState:
                is_asleep = False
            assert [each.asleep for each in statuses(pair)] == [is_asleep] * 2
            pool.wake()
    assert [report.version for report in syncing.result()] == list(range(1, 16))


@pytest.mark.parametrize("source", ["module", "disk"])
def test_a_sync_that_waits_commits_on_none_until_it_can_on_all(pair, pool, model, other, tmp_path, source):
    sync = pool.update_weights if source == "module" else pool.update_weights_from_disk
    weights = other if source == "module" else saved(other, tmp_path)
    with generating(pool, PROMPTS[:1], SamplingParams(n=2, ignore_eos=True)), ThreadPoolExecutor(1) as thread:
        pool.pause()
        with pytest.raises(InvalidState, match="cannot finish"):
            sync(weights, in_flight="wait")
        assert [each.version for each in statuses(pair)] == [0, 0] and states(pool) == ["serving"] * 2
        pool.resume()
        waiting = thread.submit(sync, weights, in_flight="wait")
    assert waiting.result().version == 1
    for server in pair:
        assert_serves(server.alone, other)


@pytest.mark.slow
def test_a_replica_that_is_ready_for_a_sync_outwaits_the_timeout_for_a_slower_one(tiny_folder, other):
    flags = ("--device", "cpu", "--no-staging", "--max-running", 1)
    with (
        serving(tiny_folder, *flags) as slow,
        serving(tiny_folder, *flags, "--timeout", 2) as quick,
        RolloutClient([slow.url, quick.url]) as pool,
        RolloutClient(slow.url) as alone,
        ThreadPoolExecutor(1) as thread,
    ):
        groups = alone.generate_as_completed([[5]], SamplingParams(n=4000, ignore_eos=True))
        syncing = thread.submit(pool.update_weights, other, in_flight="wait")
        time.sleep(4)
        alone.abort()
        assert len(list(groups)) == 1
        assert syncing.result().version == 1 and states(pool) == ["serving"] * 2


def test_a_running_request_id_is_refused_whichever_replica_has_it(pool):
    pool.pause()
    groups = pool.generate_as_completed(PROMPTS[:1], SamplingParams(n=2, max_tokens=2), ["taken"])
    with pytest.raises(InvalidRequest, match="still running: taken"):
        pool.generate(PROMPTS[1:2], SamplingParams(max_tokens=1), ["taken"])
    pool.resume()
    assert len(list(groups)) == 1
    assert pool.generate(PROMPTS[1:2], SamplingParams(max_tokens=1), ["taken"])[0].request_id == "taken"


def test_overlapping_syncs_never_share_a_version(pair, pool, model, other):
    with RolloutClient([server.url for server in pair]) as second, ThreadPoolExecutor(1) as thread:
        with pool.sync() as sync:
            late = thread.submit(second.update_weights, model)
            time.sleep(0.5)
            sync.put_all(other)
        assert isinstance(late.exception(), InvalidState) and sync.report.version == 1
        assert second.update_weights(model).version == 2


@pytest.mark.slow
def test_an_abort_holds_for_a_frozen_replica_and_a_sync_outlasts_its_return(pair, tiny_folder, model, other):
    with replica(tiny_folder) as doomed, RolloutClient([pair[0].url, doomed.url], timeout=1) as pool:
        pool.update_weights(model)
        with pool.sync(transport="http") as sync:
            with generating(pool, params=LONG) as future:
                wait_until(lambda: doomed.alone.status().generated_tokens)
                doomed.send_signal(signal.SIGSTOP)
            assert {sample.finish_reason for sample in future.result()} == {"abort"}
            doomed.kill()
            with replica(tiny_folder, "--port", doomed.url.rpartition(":")[2]):
                wait_until(lambda: states(pool)[1] != "down")
                sync.put_all(other)
        assert_serves(pool, other)


def test_with_every_replica_down_each_is_named():
    urls = [f"http://127.0.0.1:{free_port()}" for _ in range(2)]
    with RolloutClient(urls) as pool, pytest.raises(EngineUnavailable, match=f"Every replica.*{urls[0]}.*{urls[1]}"):
        pool.generate(PROMPTS)


@pytest.mark.slow
def test_dp_size_restarts_a_dead_replica_and_a_stream_goes_on_from_its_last_token(model, other, tmp_path):
    with Engine(saved(model, tmp_path), device="cpu", dp_size=2) as engine:
        engine.update_weights(other)
        expected, streamed = engine.generate(PROMPTS, LOAD), [[] for _ in range(6)]
        for count, delta in enumerate(engine.stream(PROMPTS, LOAD)):
            streamed[delta.index] += delta.token_ids
            if count == 100:
                ranks_under(model=tmp_path)[0].kill()
        assert streamed == [sample.token_ids for sample in expected]
        wait_until(lambda: sorted(states(engine)) == ["serving", "stale"], seconds=60)
        with generating(engine, params=LOAD) as future:
            engine.update_weights(model)
        assert states(engine) == ["serving"] * 2
        for sample in future.result():
            for version in set(sample.weight_versions):
                assert (
                    gaps([other, model][version - 1], sample)[torch.tensor(sample.weight_versions) == version].max()
                    < 1e-3
                )
