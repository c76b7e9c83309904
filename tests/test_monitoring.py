"""Metrics, the OpenAPI document, the log, and what an idle server costs."""

import time

import jsonschema
import openapi_spec_validator
import psutil
import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families
from support import PROMPTS, advance, generating, ranks_under, serving, wait_until

from rollout import SamplingParams, SyncError
from rollout.server.app import make_app
from trainer_bridge import RolloutClient


def get(server, path, **headers):
    return requests.get(server.url + path, headers=headers, timeout=20)


def metrics(server):
    samples = (
        sample for family in text_string_to_metric_families(get(server, "/metrics").text) for sample in family.samples
    )
    return {" ".join([each.name.removeprefix("rollout_"), *each.labels.values()]): each.value for each in samples}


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
        time.sleep(2)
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
