"""Keys, privacy, back-pressure, callers that hang up, and the stop on SIGTERM."""

import http.client
import json
import os
import re
import socket
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
import requests
from support import (
    LONG,
    PROMPTS,
    ROLLOUT,
    assert_serves,
    bits,
    gaps,
    generating,
    ranks_under,
    running,
    saved,
    serving,
    tiny_model,
    wait_until,
)
from support.word_models import word_tokenizer

from rollout import EngineUnavailable, SamplingParams, Unauthorized
from rollout.server.app import make_app
from trainer_bridge import RolloutClient

API, ADMIN = "the-api-secret", "the-admin-secret"
OPEN = {"/", "/health"}
FOR_USERS = {
    *("/generate", "/prepare", "/schema", "/status", "/v1/completions", "/v1/chat/completions", "/v1/models"),
    *("/v1/models/{name}", "/metrics", "/history", "/openapi.json", "/ready", "/health_generate", "/get_load"),
    *("/v1/loads", "/model_info", "/server_info", "/weight_version"),
    *("/get_model_info", "/get_server_info", "/get_weight_version"),
    *("/score", "/recent_group", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"),
    *("/recordings/open", "/recordings/renew", "/recordings/read", "/recordings/close"),
}
ENDLESS = {"ignore_eos": True, "n": 2, "top_k": 200}
GENERATIONS = [
    ("/generate", {"prompts": [[5, 6]], "params": ENDLESS}, "tokens"),
    ("/generate", {"input_ids": [5, 6], "sampling_params": ENDLESS | {"max_new_tokens": None}}, True),
    ("/v1/completions", {"prompt": [5, 6], "max_tokens": None, "return_token_ids": True, **ENDLESS}, True),
    (
        "/v1/chat/completions",
        {"messages": [{"role": "user", "content": "7"}], "return_token_ids": True, **ENDLESS},
        True,
    ),
]
EVERY_WAY = [(path, body | more) for path, body, stream in GENERATIONS for more in ({}, {"stream": stream})]
MAX_QUEUE = 20


@pytest.fixture(scope="module")
def chat_folder(tmp_path_factory):
    return saved(word_tokenizer(211), saved(tiny_model(max_position_embeddings=2**17), tmp_path_factory.mktemp("chat")))


@pytest.fixture(scope="module")
def guarded(chat_folder):
    flags = ["--api-key", API, f"--admin-key={ADMIN}", "--max-queue", MAX_QUEUE, "--kv-cache-tokens", 2**18]
    with serving(chat_folder, "--device", "cpu", *flags) as server:
        yield server


@pytest.fixture
def admin(guarded):
    with RolloutClient(guarded.url, admin_key=ADMIN) as client:
        yield client


def ask(server, method, path, key=None, **settings):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return requests.request(method, server.url + path, headers=headers, timeout=60, **settings)


def open_samples(client):
    status = client.status()
    return status.running + status.waiting


def test_every_registered_route_needs_its_key_and_shows_none(guarded, admin):
    routes = [(route.method, route.resource.canonical) for route in make_app(*[None] * 4).router.routes()]
    assert {path for _, path in routes} > OPEN | FOR_USERS
    for method, path in routes:
        allowed = {ADMIN} | ({API, None, "wrong"} if path in OPEN else {API} if path in FOR_USERS else set())
        if path.startswith("/recordings/{name}"):  # it needs that recording's key
            allowed = set()
        for key in (None, "wrong", API, ADMIN):
            body = {"nonsense": 1} if key == ADMIN else {}  # or it would pause, sleep and so on
            response = ask(guarded, method, path.replace("{name}", "any"), key, json=body)
            assert (response.status_code != 401) == (key in allowed), (method, path, key)
            assert "secret" not in response.text + str(response.headers)
    assert not admin.status().paused
    assert ask(guarded, "GET", "/nowhere").status_code == 401


def test_a_client_with_the_api_key_generates_and_aborts_only_its_own(guarded, admin, model, monkeypatch):
    with RolloutClient(guarded.url, api_key=API) as user:
        assert_serves(user, model)
        user.abort(["mine"])
        for call in (user.abort, user.pause, user.sleep, lambda: user.update_weights(model)):
            with pytest.raises(Unauthorized, match="admin key"):
                call()
    monkeypatch.setenv("ROLLOUT_API_KEY", API)
    monkeypatch.setenv("ROLLOUT_ADMIN_KEY", ADMIN)
    with RolloutClient(guarded.url) as trainer:
        assert trainer.update_weights(model).verified


@pytest.mark.slow
def test_an_admin_key_alone_leaves_generation_open_and_launch_ignores_it(tiny_folder, model, monkeypatch):
    monkeypatch.setenv("ROLLOUT_ADMIN_KEY", ADMIN)
    with serving(tiny_folder, "--device", "cpu") as server:
        assert ask(server, "GET", "/status").ok and ask(server, "POST", "/pause").status_code == 401
        assert requests.get(f"{server.url}/status", headers={"Origin": "null"}, timeout=20).status_code == 403
    with RolloutClient.launch(model) as owner, RolloutClient(owner.url, api_key=owner.api_key) as helper:
        assert helper.update_weights(model).verified
        assert not any(owner.api_key in " ".join(each.cmdline()) for each in psutil.Process().children(recursive=True))


def test_keys_are_in_no_command_line_and_no_rank(guarded):
    (rank,) = ranks_under(guarded.pid)
    assert "--max-queue" in (command := psutil.Process(guarded.pid).cmdline())
    assert "secret" not in str([command, rank.cmdline(), rank.environ()])
    with socket.create_connection(
        ("127.0.0.1", urlsplit(guarded.url).port)
    ) as connection:  # the last test reads the log
        connection.sendall(f"GET /status HTTP/1.1\r\nAuthorization: Bearer {API}\0\r\n\r\n".encode())
        assert b" 400 " in connection.recv(4096)


def test_sockets_and_shared_memory_are_private(guarded, admin, model):
    admin.update_weights(model, transport="ipc")
    (rank,), front = ranks_under(guarded.pid), psutil.Process(guarded.pid)
    folder = Path(json.loads(rank.cmdline()[-1])["endpoints"]["folder"])
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700 and sum(each.is_socket() for each in folder.iterdir()) == 4
    for process in (front, rank):
        assert {Path(c.laddr).parent for c in process.net_connections("unix") if c.laddr} == {folder}
        listening = {c.laddr for c in process.net_connections("inet") if c.status == psutil.CONN_LISTEN}
        assert listening == ({("127.0.0.1", urlsplit(guarded.url).port)} if process is front else set())
    shared = re.findall(r" rw-s .* (/\S+)", Path(f"/proc/{rank.pid}/maps").read_text())
    assert shared and all(path.startswith("/memfd:") for path in shared), (
        "a file with no name cannot be opened by others"
    )


@pytest.mark.parametrize(("path", "body"), EVERY_WAY, ids=range(len(EVERY_WAY)))
def test_a_caller_that_hangs_up_frees_its_samples(guarded, admin, path, body):
    connection = http.client.HTTPConnection(urlsplit(guarded.url).netloc)
    connection.request("POST", path, json.dumps(body), {"Authorization": f"Bearer {API}"})
    wait_until(lambda: admin.status().running == 2)
    admin.pause()  # so that no write to the closed socket can be what tells the server
    connection.close()
    wait_until(lambda: not open_samples(admin))
    assert admin.status().kv_tokens_used == 0
    admin.resume()


def refusals(server):
    counts = re.findall(r'route="/generate",status="429"} (\d+)', ask(server, "GET", "/metrics", API).text)
    return sum(map(int, counts))


def test_a_full_queue_is_a_429_that_our_client_waits_out_and_can_abort(guarded, admin):
    params = [SamplingParams(n=2, max_tokens=3 + index, seed=index, top_logprobs=1) for index in range(3)]
    expected = admin.generate(PROMPTS, params)
    admin.pause()
    with ThreadPoolExecutor(3) as pool:
        filler = pool.submit(admin.generate, [[5]], SamplingParams(n=MAX_QUEUE + 1, max_tokens=1))
        wait_until(lambda: open_samples(admin))
        for path, body in EVERY_WAY:
            response = ask(guarded, "POST", path, API, json=body)
            assert (response.status_code, response.headers["Retry-After"]) == (
                429,
                "1",
            ) and "max-queue" in response.text
        before = refusals(guarded)
        partly, wholly = (pool.submit(admin.generate, PROMPTS, params, list(ids)) for ids in ("abc", "xyz"))
        wait_until(lambda: refusals(guarded) >= before + 2)
        admin.abort(list("bxyz"))
        assert [sample.finish_reason for sample in wholly.result(20)] == ["abort"] * 6
        assert open_samples(admin) == MAX_QUEUE + 1 and not partly.done()
        admin.resume()
        samples = partly.result(20)
    assert len(filler.result()) == MAX_QUEUE + 1
    assert bits(samples) == [*bits(expected[:2]), ([], []), ([], []), *bits(expected[4:])]
    assert [sample.top_logprobs for sample in samples[4:]] == [sample.top_logprobs for sample in expected[4:]]


def test_sigterm_answers_everyone_with_their_tokens_and_aborts_the_sync(guarded, admin, model):
    """It is the last to use this server."""
    (rank,) = ranks_under(guarded.pid)
    with ThreadPoolExecutor(len(EVERY_WAY) + 1) as pool:
        ours = pool.submit(admin.generate, [[5, 6]], SamplingParams(n=2, ignore_eos=True))
        theirs = [pool.submit(ask, guarded, "POST", path, API, json=body) for path, body in EVERY_WAY]
        wait_until(lambda: admin.status().running == 2 + 2 * len(EVERY_WAY))
        tokens = admin.status().generated_tokens
        wait_until(lambda: admin.status().generated_tokens > tokens + 100)
        with pytest.raises(EngineUnavailable), admin.sync(transport="http") as sync:
            for name, tensor in model.state_dict().items():
                sync.put(name, tensor)
            guarded.terminate()
            assert guarded.wait(timeout=30) == 0
    for sample in ours.result():
        assert (sample.finish_reason, sample.error) == ("abort", "The server is stopping")
        sample.truncate(50)
        assert gaps(model, sample).max() < 1e-3
    for (_, body), response in zip(EVERY_WAY, (each.result() for each in theirs), strict=True):
        assert response.status_code == 200 and response.text.count('"abort"') == 2
        assert re.search(r'"(token|output)_ids":\[\d', response.text)
        assert not body.get("stream") or response.text.endswith(("[DONE]\n\n", '{"type":"finished"}\n'))
    assert not rank.is_running()
    log = "".join(guarded.log)
    assert "secret" not in log and "Traceback" not in log


@pytest.mark.slow
def test_sigterm_ends_a_server_whose_rank_is_frozen(tiny_folder):
    with serving(tiny_folder, "--device", "cpu") as server, RolloutClient(server.url) as client:
        (rank,) = ranks_under(server.pid)
        with pytest.raises(EngineUnavailable, match="closed"), generating(client) as future:
            rank.suspend()
            server.terminate()
            assert server.wait(timeout=30) == 0 and not rank.is_running()
            future.result(20)


@pytest.mark.slow
def test_sigterm_ends_a_download_that_hangs_and_answers_who_waits_for_it(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as hub:  # it never answers
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "HF_HOME": str(tmp_path)}
        variables |= {"HF_HUB_OFFLINE": "0", "HF_HUB_ETAG_TIMEOUT": "600", "no_proxy": "*"}
        command = [*ROLLOUT, "serve", "some/model", "--port", 0]
        with running(*command, stderr=subprocess.PIPE, env=os.environ | variables) as server, hub.accept()[0]:
            server.url = re.search(r"Starting at (\S+)", server.stderr.readline())[1]
            connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=60)
            connection.request("POST", "/generate", json.dumps({"prompts": PROMPTS}))
            assert ask(server, "GET", "/health").status_code == 503
            server.terminate()
            assert connection.getresponse().status == 503 and server.wait(timeout=60) == 0


@pytest.mark.slow
def test_samples_go_on_at_another_replica_when_theirs_is_stopped(tiny_folder):
    flags = (tiny_folder, "--device", "cpu", "--threads", 1)
    with serving(*flags) as first, serving(*flags) as second, RolloutClient([first.url, second.url]) as client:
        with generating(client) as future:
            wait_until(lambda: ask(first, "GET", "/status").json()["running"])
            first.terminate()
            samples = future.result(120)
        assert {(sample.finish_reason, len(sample.token_ids)) for sample in samples} == {("length", LONG.max_tokens)}


@pytest.mark.slow
def test_sigterm_keeps_the_tokens_of_a_batch_that_is_partly_queued(tiny_folder):
    body = {"input_ids": [[5], [6], [7]], "sampling_params": {"max_new_tokens": None, "ignore_eos": True}}
    with serving(tiny_folder, "--device", "cpu", "--max-running", 1) as server, ThreadPoolExecutor(1) as pool:
        asked = pool.submit(ask, server, "POST", "/generate", API, json=body)
        wait_until(lambda: ask(server, "GET", "/status", API).json()["generated_tokens"])
        server.terminate()
        first, *_, last = asked.result().json()
    assert first["output_ids"] and not last["output_ids"] and last["meta_info"]["finish_reason"]["type"] == "abort"
