"""Callers that fork, stall, hold the GIL or run out of files, and servers that are restarted under them."""

import asyncio
import ctypes
import multiprocessing
import re
import resource
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import peft
import psutil
import pytest
import requests
from support import PIPES, PROMPTS, assert_serves, free_port, generating, running, serving, tiny_model, wait_until
from support.score_checks import assert_scores_truth

from rollout import Adapter, InvalidState, SamplingParams
from trainer_bridge import AsyncRolloutClient, RolloutClient

ENDLESS = SamplingParams(n=2, ignore_eos=True)
SHORT = SamplingParams(max_tokens=2, ignore_eos=True)
NORM = "model.norm.weight"
MAX_QUEUE = 2000

FORKING_TRAINER = """
import os, sys, time
from rollout import SamplingParams
from trainer_bridge import RolloutClient

client = RolloutClient(sys.argv[1])
client.pause()
groups = client.generate_as_completed([[5, 6]], SamplingParams(n=2))
if not (child := os.fork()):
    sys.stdin.read()
    os._exit(0)
print(child, flush=True)
time.sleep(600)
"""

CLIENT_WITH_FEW_FILES = """
import asyncio, resource, sys
from rollout import SamplingParams
from trainer_bridge import AsyncRolloutClient

async def main():
    async with AsyncRolloutClient(sys.argv[1]) as client:
        await client.pause()
        params = SamplingParams(max_tokens=2, ignore_eos=True)
        calls = asyncio.gather(*(client.generate([[5]], params) for _ in range(100)))
        while (await client.status()).waiting < 32:
            await asyncio.sleep(0.01)
        await client.resume()
        print(sum(len(samples[0].token_ids) for samples in await calls))

resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
asyncio.run(main())
"""


def open_samples(client):
    status = client.status()
    return status.running + status.waiting


@pytest.fixture(scope="module")
def cramped(tiny_folder):
    """A server with few files and a short queue."""
    with serving(tiny_folder, "--device", "cpu", "--max-queue", MAX_QUEUE) as server:
        psutil.Process(server.pid).rlimit(resource.RLIMIT_NOFILE, (128, 128))
        yield server


@contextmanager
def proxy_that_never_hangs_up(url):
    """Passes bytes both ways, but does not tell the server when a caller has closed its connection."""

    def carry(source, target):
        while data := source.recv(1 << 16):
            target.sendall(data)

    def accept():
        while True:
            connections.append(near := listener.accept()[0])
            connections.append(far := socket.create_connection(("127.0.0.1", urlsplit(url).port)))
            threads.submit(carry, near, far)
            threads.submit(carry, far, near)

    connections = []
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(32) as threads:
        threads.submit(accept)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            for each in (listener, *connections):
                with suppress(OSError):  # its other end has reset it
                    each.shutdown(socket.SHUT_RDWR)
    for each in connections:
        each.close()


def test_scores_that_find_the_queue_full_are_sent_again(cramped, model):
    with RolloutClient(cramped.url) as client, ThreadPoolExecutor(1) as pool:
        client.pause()
        filling = client.stream([[5]], SamplingParams(n=MAX_QUEUE, max_tokens=1))
        scoring = pool.submit(assert_scores_truth, client, model, [([5, 6], [7, 8]), ([9], [4])])
        time.sleep(0.2)
        assert client.status().waiting == MAX_QUEUE
        client.resume()
        assert len(scoring.result()) == 2 and len(list(filling)) == MAX_QUEUE


def test_leaving_a_loop_aborts_its_samples_although_the_connection_stays_open(server, client):
    client.pause()
    with proxy_that_never_hangs_up(server.url) as url, RolloutClient(url) as behind:
        groups = behind.generate_as_completed(PROMPTS, ENDLESS, ["a", "b", "c"])
        assert open_samples(client) == 6
        del groups
        wait_until(lambda: not open_samples(client))


def test_the_id_of_a_request_that_was_left_is_free_at_once(either):
    for _ in range(20):
        for _ in either.stream(PROMPTS[:1], ENDLESS, ["again"]):
            break
        assert either.generate(PROMPTS[:1], SHORT, ["again"])[0].finish_reason == "length"


def test_a_forked_child_holds_none_of_a_clients_connections(server, client):
    port = urlsplit(server.url).port

    def connections_of(pid):
        return [each for each in psutil.Process(pid).net_connections("tcp") if each.raddr and each.raddr.port == port]

    context = multiprocessing.get_context("fork")
    started, done = context.Event(), context.Event()
    with generating(client) as future:
        child = context.Process(target=lambda: (started.set(), done.wait(60)))
        child.start()
        assert started.wait(60) and connections_of(None) and not connections_of(child.pid)
        done.set()
        child.join()
    assert all(sample.token_ids for sample in future.result())


def test_a_trainer_that_dies_frees_its_samples_although_its_child_lives(server, client):
    with running(sys.executable, "-c", FORKING_TRAINER, server.url, **PIPES) as trainer:
        child = psutil.Process(int(trainer.stdout.readline()))
        assert open_samples(client) == 2
        trainer.kill()
        wait_until(lambda: not open_samples(client))
        assert child.status() != psutil.STATUS_ZOMBIE
        trainer.stdin.close()


def test_a_trainer_that_holds_the_gil_does_not_blame_the_server(server, client, model):
    client.pause()
    with RolloutClient(server.url, timeout=2) as impatient:
        groups = impatient.generate_as_completed(PROMPTS, SHORT)
        for _ in range(10):
            ctypes.PyDLL(None).usleep(400_000)  # which keeps the GIL
        client.resume()
        assert len(list(groups)) == 3


def test_a_caller_that_stops_reading_keeps_nobody_out(cramped):
    params = {"n": MAX_QUEUE, "max_tokens": 2, "ignore_eos": True, "top_logprobs": 200}  # 20 MB, more than is buffered
    body = {"prompts": [[5]], "params": params, "stream": "samples"}
    with RolloutClient(cramped.url) as client:
        before = client.status().generated_tokens
        with requests.post(f"{cramped.url}/generate", json=body, stream=True, timeout=60) as stalled:
            wait_until(lambda: client.status().generated_tokens == before + 2 * MAX_QUEUE, seconds=60)
            short = {"prompts": [[5]], "params": {"max_tokens": 1}}
            assert requests.post(f"{cramped.url}/generate", json=short, timeout=60).status_code == 200
            assert stalled.text.count('"finish_reason":"length"') == MAX_QUEUE, "and it has lost nothing"


def test_at_the_servers_limit_of_files_calls_wait_and_resume_still_gets_through(cramped):
    async def main():
        async with AsyncRolloutClient(cramped.url) as client:
            await client.pause()
            calls = asyncio.gather(*(client.generate([[5]], SHORT) for _ in range(200)))
            await asyncio.to_thread(wait_until, lambda: "limit of 128 open files" in "".join(cramped.log))
            assert 0 < (await client.status()).waiting < 128
            await client.resume()
            return await calls

    assert [len(samples[0].token_ids) for samples in asyncio.run(main())] == [2] * 200


def test_at_a_clients_limit_of_files_calls_wait_and_resume_still_gets_through(server, client):
    with running(sys.executable, "-c", CLIENT_WITH_FEW_FILES, server.url, stderr=PIPES["stdout"], **PIPES) as process:
        printed, logged = process.communicate(timeout=120)
    assert printed == "200\n" and "limit of 64 open files" in logged


def test_a_commit_counts_as_one_although_its_trainer_has_left_before_the_reply(server, client, tiny_folder):
    def outcomes():
        counts = re.findall(r'rollout_syncs_total{outcome="(\w+)"} (\d+)', requests.get(f"{server.url}/metrics").text)
        return {outcome: int(count) for outcome, count in counts}

    before, wide = outcomes(), [[i + 3] * 3000 for i in range(8)]  # whose rebuild holds the reply back
    endless = SamplingParams(ignore_eos=True)
    with generating(client, wide, endless), ThreadPoolExecutor(1) as thread, RolloutClient(server.url) as leaving:
        thread.submit(leaving.update_weights_from_disk, tiny_folder, version=5)
        wait_until(lambda: client.status().version == 5)
    wait_until(lambda: outcomes() != before)
    assert outcomes() == before | {"committed": before["committed"] + 1}


def test_after_a_restart_no_client_gets_older_weights(tiny_folder, model, other):
    flags = (tiny_folder, "--device", "cpu", "--port", free_port())
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(tiny_model(), config)
    adapter = Adapter(peft.get_peft_model_state_dict(adapted), config)
    with serving(*flags) as server:
        adapting, trainer, worker, idle = (RolloutClient(server.url) for _ in range(4))
        assert_serves(idle, model)
        trainer.pause()
        groups = worker.generate_as_completed(PROMPTS[:1], SHORT)  # it starts before any sync
        adapting.update_weights(adapter, version=3)
        trainer.update_weights(other, version=7)
        trainer.resume()
        assert next(groups)[0].weight_versions == [7, 7]
    with serving(*flags), adapting, trainer, worker, idle:
        for client in (adapting, trainer, worker):
            with pytest.raises(InvalidState, match="has been restarted"):
                client.generate(PROMPTS)
        assert_serves(idle, model)
        for partial in ({NORM: other.state_dict()[NORM]}, adapter):  # they would land on the checkpoint
            with pytest.raises(InvalidState, match="has been restarted"):
                trainer.update_weights_from_tensor(partial)
        assert trainer.update_weights(other).version == 8
        assert assert_serves(worker, other)[0].weight_versions[0] == 8
        assert_serves(trainer, other)
