"""Metrics, the OpenAPI document, the log, and what an idle server costs."""

import asyncio
import time

import jsonschema
import openapi_spec_validator
import psutil
import pytest
import requests
import torch
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families
from support import PROMPTS, VOCAB, advance, generating, ranks_under, serving, true_distributions, wait_until

from rollout import SamplingParams, SyncError
from rollout.protocol.outputs import ReplicaStatus, SyncReport, WeightChange
from rollout.server.app import make_app
from rollout.server.monitoring.recorder import Monitor
from trainer_bridge import RolloutClient


def get(server, path, **headers):
    return requests.get(server.url + path, headers=headers, timeout=20)


def metrics(server):
    samples = (
        sample for family in text_string_to_metric_families(get(server, "/metrics").text) for sample in family.samples
    )
    return {" ".join([each.name.removeprefix("rollout_"), *each.labels.values()]): each.value for each in samples}


def test_a_sync_reports_how_much_it_has_changed(engine, model):
    assert engine.update_weights(model).change == WeightChange(0, 0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(torch.where(torch.rand(parameter.shape) < 0.1, 0.5, 1))
    engine.sleep(discard_weights=True)
    change = engine.update_weights(model).change
    assert (change.share, change.relative_norm) == pytest.approx((0.1, 0.5 * 0.1**0.5), rel=0.2)


def test_each_version_has_its_figures_and_a_group_can_be_read(server, client, model, other):
    params = SamplingParams(max_tokens=5, ignore_eos=True, seed=0)
    client.update_weights(model, version=71)
    varied = client.generate(PROMPTS, replace(params, n=3))
    client.update_weights(other, version=72)
    client.generate(PROMPTS[:1], replace(params, n=4, temperature=0))  # an evaluation
    for _ in range(3):  # a group whose samples are sent one by one, as verl does
        (equal,) = client.generate([[8, 9]], params)
    list(client.stream([[3]], replace(params, n=2, ignore_eos=False, stop_token_ids=range(VOCAB))))

    figures = metrics(server)
    names = ("samples", "equal_groups", "cut_off", "changed_weights")
    assert [figures[f"version_{name} 71"] for name in names] == [9, 0, 1, 0]
    assert [figures[f"version_{name} 72"] for name in names] == [5, 0.5, 0.6, 1]
    group = get(server, "/recent_group").json()
    assert (group["version"], group["prompt"]) == (72, "8 9")
    assert [sample["text"] for sample in group["samples"]] == [" ".join(map(str, equal.token_ids))] * 3
    truth = torch.cat([true_distributions(model, sample) for sample in varied])
    assert figures["version_entropy 71"] == pytest.approx(-(truth.exp() * truth).sum(1).mean().item(), abs=1e-3)
    assert figures["version_logprob 71"] == pytest.approx(sum(sum(sample.logprobs) for sample in varied) / 45)


def test_metrics_and_the_log_tell_what_happened(server, client, model):
    before = metrics(server)
    for stream in (None, "samples", "tokens"):
        params = {"n": 2, "max_tokens": 5, "ignore_eos": True}
        requests.post(
            f"{server.url}/generate", json={"prompts": PROMPTS, "params": params, "stream": stream}, timeout=20
        )
    report = client.update_weights(model, version=4321)
    sync_id = requests.post(f"{server.url}/sync/begin", json={}, timeout=20).json()["sync_id"]
    piece = {"name": "two\nlines", "dtype": "float32", "shape": [1], "first_row": 0, "rows": 1, "offset": 0}
    requests.post(
        f"{server.url}/sync/put", json={"sync_id": sync_id, "pieces": [piece], "data": "AAAAAA=="}, timeout=20
    )
    after = metrics(server)
    expected = {
        "generated_tokens_total": 90,
        "prompt_tokens_total": 6 * sum(map(len, PROMPTS)),
        "output_tokens_count length": 18,
        "output_tokens_sum length": 90,
        "requests_total /generate 200": 3,
        "syncs_total committed": 1,
        "syncs_total aborted": 1,
        "sync_bytes_total": report.bytes,
        "sync_stall_seconds_count": 1,
    }
    assert {name: after[name] - before.get(name, 0) for name in expected} == expected
    assert (after["version"], after["replica_serving 0"], after["running"]) == (4321, 1, 0)
    wait_until(lambda: any("A sync was aborted: Unknown tensors: two lines" in line for line in server.log))
    assert [sum(words in line for line in server.log) for words in ("Version 4321:", "two lines")] == [1, 1]


@pytest.mark.parametrize("in_flight", ["keep", "wait"])
def test_each_refused_sync_is_shown_once_with_its_cause(server, client, model, in_flight):
    weights = model.state_dict()
    norm = weights["model.norm.weight"]
    for changes in ({"no.such.weight": norm}, {"model.norm.weight": norm[1:]}, {"model.norm.weight": norm * torch.nan}):
        before = metrics(server)["syncs_total aborted"]
        with pytest.raises(SyncError) as refusal:
            client.update_weights(weights | changes, in_flight=in_flight)
        assert metrics(server)["syncs_total aborted"] == before + 1
        cause = get(server, "/history").json()["syncs"][-1]["error"]
        assert next(iter(changes)) in cause and str(refusal.value)[:80] in cause
        wait_until(lambda cause=cause: any(f"A sync was aborted: {cause}" in line for line in server.log))


def test_the_replicas_reports_of_a_sync_count_once_with_the_slowest_times(client):
    class Pool:
        status = replace(client.status(), replicas=[ReplicaStatus("", "serving", 0, None)] * 3)

        async def call(self, command):
            return self.status

    def counted():
        outcomes = [value("rollout_syncs_total", {"outcome": outcome}) for outcome in ("committed", "aborted")]
        return [*outcomes, value("rollout_sync_seconds_sum"), value("rollout_sync_stall_seconds_sum")]

    pool, monitor = Pool(), Monitor()
    monitor.status = pool.status
    value = monitor.registry.get_sample_value
    report = SyncReport(version=1, bytes=8, seconds=1, transport="ipc", staged=True, verified=True, stall_seconds=1)
    for times in ({"seconds": 5}, {"stall_seconds": 3}, {}):
        monitor.sync_committed("all three", replace(report, **times))
        monitor.sync_aborted("refused", "NaN")
    assert counted() == [1, 1, 5, 3]

    monitor.sync_aborted("one lost, one down", "its rank died")
    pool.status = replace(pool.status, syncing=True)
    asyncio.run(monitor.poll(pool))
    monitor.sync_committed("one lost, one down", report)
    pool.status = replace(pool.status, syncing=False)
    asyncio.run(monitor.poll(pool))
    assert counted() == [2, 1, 6, 4]
    assert [sync.get("error") for sync in monitor.syncs()] == [None, "NaN", None]


def test_the_points_of_short_batches_add_up_to_the_counter_and_show_the_samples(server, client):
    def points():
        return [point for point in get(server, "/history").json()["points"] if point["time"] > started]

    def run_a_short_batch():
        client.generate(PROMPTS, SamplingParams(max_tokens=20, ignore_eos=True))
        return any(point["running"] == len(PROMPTS) for point in points())

    started = time.time()
    wait_until(run_a_short_batch, 60)
    total = metrics(server)["generated_tokens_total"]
    wait_until(lambda: (points()[-1]["tokens"], points()[-1]["running"]) == (total, 0))


def test_prefix_sharing_is_measured(server, client):
    with generating(client, [[7] * 1024], SamplingParams(n=4, ignore_eos=True)):
        client.pause()
        now = metrics(server)
    assert (now["paused"], now["running"]) == (1, 4)
    assert 3 * 960 <= now["kv_tokens_unshared"] - now["kv_tokens_used"] <= 3 * 1024


def test_the_document_is_valid_has_every_route_and_fits_real_replies(server, client):
    document = get(server, "/openapi.json").json()
    openapi_spec_validator.validate(document)
    registered = {(route.method.lower(), route.resource.canonical) for route in make_app(*[None] * 4).router.routes()}
    described = {(method, path) for path, methods in document["paths"].items() for method in methods}
    assert described == {each for each in registered if each[0] != "head"}
    generate = {"prompts": PROMPTS, "params": {"max_tokens": 2, "top_logprobs": 1}}
    for path, body in {"/status": {}, "/schema": {}, "/prepare": {"generate": generate}, "/sleep": {"a": 1}}.items():
        response, replies = requests.post(server.url + path, json=body, timeout=20), document["paths"][path]["post"]
        schema = replies["responses"]["200" if response.ok else "default"]["content"]["application/json"]["schema"]
        jsonschema.validate(response.json(), schema | {"components": document["components"]})


def test_only_the_pages_own_data_may_be_fetched_by_a_page(server):
    own = {"Sec-Fetch-Site": "same-origin"}
    assert get(server, "/history", **own).ok
    assert get(server, "/flush_cache", **own).status_code == 403
    for headers in ({"Sec-Fetch-Site": "same-site"}, {"Origin": "null"}, own | {"Host": "rebound.example"}):
        assert get(server, "/history", **headers).status_code == get(server, "/", **headers).status_code == 403


@pytest.mark.slow
def test_it_logs_and_samples_only_while_busy(tiny_folder):
    with serving(tiny_folder, "--device", "cpu") as server, RolloutClient(server.url) as client:
        while not any("tokens/s" in line for line in server.log):
            with generating(client, params=SamplingParams(n=64, ignore_eos=True)) as future:
                wait_until(lambda: future.done() or any("tokens/s" in line for line in server.log), 120)
        wait_until(lambda: not get(server, "/history").json()["points"][-1]["running"])
        time.sleep(3)  # the last point is that of a whole second with no work
        processes = [psutil.Process(server.pid), *ranks_under(server.pid)]

        def seen():
            return len(server.log), len(get(server, "/history").json()["points"])

        before, used = seen(), sum(sum(each.cpu_times()[:2]) for each in processes)
        time.sleep(11)
        assert sum(sum(each.cpu_times()[:2]) for each in processes) - used < 0.5
        assert seen() == before


@pytest.mark.slow
def test_a_replicas_death_shows_and_lowers_no_counter(tiny_folder, model):
    with serving(tiny_folder, "--device", "cpu", "--dp-size", 2) as server, RolloutClient(server.url) as client:
        with generating(client):
            advance(client)
        with pytest.raises(SyncError), client.sync(transport="http") as sync:
            sync.put("unknown", model.lm_head.weight)
        before = metrics(server)
        assert (before["syncs_total aborted"], before["replica_serving 0"], before["replica_serving 1"]) == (1, 1, 1)
        ranks_under(server.pid)[0].kill()
        after = wait_until(
            lambda: (now := metrics(server))["replica_serving 0"] + now["replica_serving 1"] == 1 and now
        )
        assert after["generated_tokens_total"] == before["generated_tokens_total"] > 0
