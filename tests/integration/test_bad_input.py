"""Bad input, made from the OpenAPI document and by hand, against a server whose memory is capped."""

import base64
import contextlib
import gzip
import json
import re
import resource
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import jsonschema
import msgspec
import psutil
import pytest
import requests
from support import PROMPTS, SMOL, bits, saved, serving, tiny_model
from transformers import AutoTokenizer

from rollout import SamplingParams
from rollout.protocol.policies import MAX_POLICIES
from rollout.server.app import DIALECTS
from trainer_bridge import RolloutClient

pytestmark = pytest.mark.slow

SPARE_BYTES, SECONDS = 2 << 30, 20
POSTS = sorted({route.path for routes in DIALECTS.values() for route in routes if route.method == "POST"})
POSTS = [path for path in POSTS if "/v1/v1/" not in path]  # second spellings
RECORDED = "/recordings/{name}"
BAD = [None, True, -1, 0, 7, 0.5, -1e308, 1e308, 2**31, 2**63 - 1, 2**64, -(10**30), "", "x\0", "é" * 5000]
BAD += [[], [[]], [None], {}, {"x": 1}, {"1": 2**70}]
NOT_FINITE = [float("nan"), float("inf"), float("-inf")]
HOSTS = {"host", "master_address"}  # never changed, so that the engine is only ever sent to our own socket
NORM, Q = "model.norm.weight", "model.layers.0.self_attn.q_proj.weight"
PIECE = {"name": NORM, "dtype": "float32", "shape": [48], "first_row": 0, "rows": 48, "offset": 0}
NEEDS_SYNC = ("/sync/put", "/sync/prepare", "/sync/commit")
HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    tokenizer, empty = AutoTokenizer.from_pretrained(SMOL), tmp_path_factory.mktemp("empty")
    model = tiny_model("mixtral", vocab_size=len(tokenizer), num_local_experts=3)
    folder = saved(tokenizer, saved(model, tmp_path_factory.mktemp("mixture")))
    flags = ["--device", "cpu", "--max-model-len", 96, "--kv-cache-tokens", 4096, "--threads", 1, "--timeout", 8]
    with (
        serving(folder, *flags, cwd=empty) as server,
        RolloutClient(server.url) as server.client,
        requests.Session() as server.http,
        socket.create_server(("127.0.0.1", 0)) as own,
    ):
        server.own_port, server.document = own.getsockname()[1], server.http.get(f"{server.url}/openapi.json").json()
        server.client.update_weights(model, version=0)
        server.recording = server.http.post(f"{server.url}/recordings/open", json={"params": {"max_tokens": 2}}).json()
        server.client.generate(["warm"], SamplingParams(max_tokens=2, top_p=0.5, repetition_penalty=2))
        for process in (front := psutil.Process(server.pid), *front.children()):
            process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + SPARE_BYTES,) * 2)
        yield server
    assert "Traceback" not in "".join(server.log), "".join(server.log)


@pytest.fixture(autouse=True)
def bystander(target):
    """Another user, who must get the same samples throughout."""
    params, done = SamplingParams(n=2, max_tokens=4, seed=0), threading.Event()
    expected = bits(target.client.generate(PROMPTS, params))

    def keep_generating():
        while True:
            is_last = done.wait(0.05)
            assert bits(target.client.generate(PROMPTS, params)) == expected
            if is_last:
                return

    with ThreadPoolExecutor(1) as pool:
        generating = pool.submit(keep_generating)
        yield
        done.set()
        generating.result()


def send(target, path, body, **headers):
    data = body if isinstance(body, bytes) else json.dumps(body)
    headers = {"Content-Type": "application/json", "Accept": "application/json"} | headers
    headers["X-Api-Key"] = target.recording["api_key"]
    path = path.replace("{name}", target.recording["recording_id"])
    return target.http.post(target.url + path, data, headers=headers, timeout=SECONDS)


@contextlib.contextmanager
def open_sync(target, **begin):
    sync_id = send(target, "/sync/begin", {"partial": True} | begin).json()["sync_id"]
    yield sync_id
    send(target, "/sync/abort", {"sync_id": sync_id})


def unfinished_sample(target):
    params = {"max_tokens": 2, "top_logprobs": 1, "top_k": 2, "return_sampling_mask": True, "ignore_eos": True}
    params["return_routed_experts"] = True
    (sample,) = send(target, "/generate", {"prompts": [[5, 6]], "params": params}).json()["samples"]
    return sample | {"finish_reason": "abort"}, params | {"max_tokens": 4}


def good_bodies(target):
    sample, params = unfinished_sample(target)
    generate = {"prompts": [[5, 6]], "params": {"max_tokens": 2}}
    resume = {"prompts": [{"samples": [sample]}], "params": params}
    rendezvous = {"host": "127.0.0.1", "port": target.own_port, "backend": "gloo", "size": 2}
    group = {"master_address": "127.0.0.1", "master_port": target.own_port, "rank_offset": 1, "world_size": 2}
    sglang = {"sampling_params": {"max_new_tokens": 2}, "return_logprob": True}
    echo = {"echo": True, "logprobs": 1}
    chats = {
        "/v1/chat/completions": [{"messages": HELLO, "max_tokens": 2}],
        "/v1/responses": [{"input": HELLO, "max_output_tokens": 2}],
        "/v1/messages": [
            {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}], "max_tokens": 2}
        ],
        "/v1/messages/count_tokens": [{"messages": HELLO}],
    }
    return {
        **chats,
        **{RECORDED + path: bodies for path, bodies in chats.items()},
        **{f"/recordings/{name}": [{"recording_id": "none"}] for name in ("renew", "read", "close")},
        "/recordings/open": [{"expires_after": 1}],
        "/generate": [generate, resume, sglang | {"input_ids": [5, 6]}, sglang | {"text": ["Hi"], "stream": True}],
        "/prepare": [{"generate": resume}],
        "/score": [{"sequences": [{"prompt_ids": [5, 6], "token_ids": [7, 8]}]}],
        "/v1/completions": [{"prompt": [5, 6], "max_tokens": 2}, {"prompt": [5, 6], "max_tokens": 0} | echo],
        "/sync/begin": [{"sync_id": "ID", "adapter": {Q: 2}}],
        "/sync/connect": [{"sync_id": "ID", "rendezvous": rendezvous}],
        "/sync/put": [{"sync_id": "ID", "pieces": [PIECE], "data": base64.b64encode(bytes(192)).decode()}],
        "/sync/stage": [{"sync_id": "ID", "names": [NORM]}],
        "/sync/from_disk": [{"folder": "nowhere"}, {"folder": "nowhere", "policy": "critic"}],
        "/snapshot": [{"policy": "reference", "sync_id": "ID"}],
        "/drop_policy": [{"policy": "absent"}],
        **{f"/sync/{name}": [{"sync_id": "ID"}] for name in ("hold", "prepare", "commit", "abort")},
        "/init_weights_update_group": [group | {"backend": "gloo"}],
        "/update_weights_from_distributed": [{"names": [NORM], "dtypes": ["float32"], "shapes": [[48]]}],
        "/update_weights_from_disk": [{"model_path": "nowhere"}],
        "/update_weight_version": [{"new_version": "a"}],
    }


def spoilt(document, schema, good, bad, path=()):
    """`good` with one bad value, in turn at every place that the schema has. Each comes with the names above it."""
    if "$ref" in schema:
        schema = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
    for option in schema.get("anyOf", ()):
        yield from spoilt(document, option, good, bad, path)
    if schema.get("type") == "array" and (good is None or isinstance(good, list)):
        first, *rest = good or [None]
        yield from ((path, [value, *rest]) for value in bad)
        inner = spoilt(document, schema.get("items") or {}, first, bad, path)
        yield from ((names, [value, *rest]) for names, value in inner)
    if schema.get("type") == "object" and (good is None or isinstance(good, dict)):
        good, fields = good or {}, schema.get("properties") or {key: {} for key in good or ["x"]}
        if good.keys() <= fields.keys() and {*schema.get("required", ())} <= good.keys():
            for name in sorted(fields.keys() - HOSTS):
                yield from (((*path, name), good | {name: value}) for value in bad)
                inner = spoilt(document, fields[name], good.get(name), bad, (*path, name))
                yield from ((names, good | {name: value}) for names, value in inner)
            for name in schema.get("required", ()):
                yield (*path, name), {key: value for key, value in good.items() if key != name}


def problem_with(response, names, must_refuse):
    if response.status_code >= 500 or (must_refuse and response.ok):
        return f"{response.status_code} {response.text[:200]}"
    if response.status_code == 400 and must_refuse and not any(name in response.text for name in names):
        return f"names no field: {response.text[:200]}"
    return None


@pytest.mark.parametrize("path", POSTS)
def test_every_field_of_every_route_refuses_what_the_document_does_not_allow(target, path):
    content = target.document["paths"][path]["post"].get("requestBody", {}).get("content", {})
    if not content:
        assert "pickles" in send(target, path, {}).json()["message"]
        return
    schema, problems = content["application/json"]["schema"], []
    validator = jsonschema.Draft202012Validator(schema | {"components": target.document["components"]})
    # A body that the document allows is sent too, unless it would rightly disturb the bystander or wait for a peer.
    is_harmless = re.search("generate$|score|prepare|completions|begin$|put|commit|disk|distributed|snap|drop", path)
    is_harmless = is_harmless or re.search("responses|messages|recordings", path)
    for good in good_bodies(target).get(path, [{}]):
        assert validator.is_valid(good)
        is_dialect = "application/msgpack" not in content or "sampling_params" in good
        # The dialects take a null as a field left out, true as a number and 0 as false.
        loose = {json.dumps(body) for _, body in spoilt(target.document, schema, good, [True, 0])}
        loose -= {json.dumps(body) for _, body in spoilt(target.document, schema, good, [])}
        for names, body in spoilt(target.document, schema, good, BAD):
            is_loose = is_dialect and ("null" in json.dumps(body) or json.dumps(body) in loose)
            must_refuse = not validator.is_valid(body) and not is_loose
            asks_for_newer_weights = names[-1] == "least_epoch" or body.get("abort_all_requests") is True
            if must_refuse or (is_harmless and not asks_for_newer_weights):
                with open_sync(target) if path in NEEDS_SYNC else contextlib.nullcontext() as id:
                    id = id or f"begun-{len(problems)}-{hash(json.dumps(body))}"
                    response = send(target, path, body | {"sync_id": id} if body.get("sync_id") == "ID" else body)
                if path == "/snapshot" and response.ok and body.get("commit") is False:
                    send(target, "/sync/abort", {"sync_id": id})
                if path == "/sync/begin" and response.ok:
                    send(target, "/sync/abort", {"sync_id": response.json()["sync_id"]})
                if problem := problem_with(response, names, must_refuse):
                    problems.append(f"{'.'.join(names)} in {json.dumps(body)[:300]}: {problem}")
    assert not problems, "\n".join(problems)


def test_numbers_that_are_not_finite_are_refused_in_both_formats(target):
    for path, bodies in good_bodies(target).items():
        content = target.document["paths"][path]["post"]["requestBody"]["content"]
        for names, body in spoilt(target.document, content["application/json"]["schema"], bodies[0], NOT_FINITE):
            assert send(target, path, body).status_code == 400, body
            if "application/msgpack" in content and not {"samples", "x", "data"} & {*names} and "data" not in body:
                response = send(target, path, msgspec.msgpack.encode(body), **{"Content-Type": "application/msgpack"})
                assert not problem_with(response, names, must_refuse=True), body


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


GENERATORS = {
    "native": ("/generate", "prompts", lambda prompt, **params: {"prompts": [prompt], "params": params}),
    "sglang": ("/generate", "input_ids", lambda prompt, **params: {"input_ids": prompt, "sampling_params": params}),
    "openai": ("/v1/completions", "prompt", lambda prompt, **params: {"prompt": prompt, **params}),
}


@pytest.mark.parametrize(("path", "field", "body"), GENERATORS.values(), ids=GENERATORS)
def test_prompts_and_limits(target, path, field, body):
    cases = [(body(prompt), field) for prompt in ([], [-1], [49152], [2**64], [5, True], [5, 1.5], [5, "a"])]
    limits = {"n": [0, 4097], "stop": [["a"] * 65, "a" * 1025, [""]], "stop_token_ids": [[49152], [5] * (2**18 + 1)]}
    limits |= {"temperature": [-1, 1e7], "top_p": [0, 2], "min_p": [2], "top_k": [-2], "repetition_penalty": [0]}
    limits |= {"presence_penalty": [3], "frequency_penalty": [-3], "thinking_budget": [-1, 5]}
    limits["logit_bias"] = [{"49152": 1}, {"a": 1}, {"-1": 1}, {"5": 101}, dict.fromkeys(map(str, range(1025)), 1)]
    limits["regex"] = ["(", r"(a)\1", "a" * (2**18 + 1), "a?" * 60_000, "(" * 9000 + ")" * 9000]
    limits["json_schema"] = ["{", "[]", {"$ref": "#"}, {"type": 5}, {"x-guidance": 1}, {"a": nested(64)}]
    cases += [(body([5], **{name: value}), name) for name, values in limits.items() for value in values]
    for sent, name in cases:
        response = send(target, path, sent)
        assert response.status_code == 400 and re.search(rf"\b{name}\b", response.text), (name, response.text)


def test_a_call_for_too_many_samples_is_refused(target):
    response = send(target, "/generate", {"prompts": [[5]] * 100_000, "params": {"n": 4096}})
    assert response.status_code == 400 and "1000000 samples" in response.text


def test_nesting_has_a_limit(target):
    for depth in (63, 500, 900):
        deep = [HELLO[0] | {"more": nested(depth)}]
        for path, body in (
            ("/generate", {"prompts": [deep, deep]}),
            ("/v1/chat/completions", {"messages": deep}),
            (f"{RECORDED}/v1/chat/completions", {"messages": deep}),
            ("/v1/responses", {"input": "Hi", "tools": [{"type": "function", "name": "f", "parameters": deep[0]}]}),
            ("/v1/messages", {"messages": HELLO, "tools": [{"name": "f", "input_schema": deep[0]}]}),
            ("/v1/chat/completions", {"messages": HELLO, "tools": deep}),
        ):
            response = send(target, path, body)
            assert response.status_code == 400 and "nested" in response.text, response.text
    assert send(target, "/generate", {"prompts": [[HELLO[0] | {"more": nested(62)}]], "params": {"max_tokens": 1}}).ok
    for path in POSTS:
        assert send(target, path, b'{"prompts": [[{"a":' + b"[" * 200_000).status_code == 400


def test_a_huge_text_is_not_tokenised_whole(target):
    text = "one two three " * 4_000_000
    (sample,) = send(target, "/generate", {"prompts": [text]}).json()["samples"]
    assert sample["finish_reason"] == "error" and "max_model_len" in sample["error"]
    response = send(target, "/v1/chat/completions", {"messages": [{"role": "user", "content": text}]})
    assert response.status_code == 400 and "messages" in response.text
    reply = send(target, f"{RECORDED}/v1/responses", {"input": "Hi"}).json()
    response = send(
        target, f"{RECORDED}/v1/responses", {"input": text[: 30 << 20], "previous_response_id": reply["id"]}
    )
    assert response.status_code == 400 and "fills the context" in response.text
    assert send(target, f"{RECORDED}/v1/responses", {"input": text}).status_code == 413
    target.http.close()
    assert len(send(target, "/generate", {"prompts": [[5]], text: 1}).text) < 5000


@pytest.mark.parametrize(
    "change", [{"layers": 0}, {"layers": 3}, {"chosen": -2}, {"chosen": 0, "data": ""}, {"data": "AA=="}]
)
def test_routes_that_do_not_fit_a_resumed_sample_are_refused(target, change):
    sample, params = unfinished_sample(target)
    assert send(target, "/generate", {"prompts": [{"samples": [sample]}], "params": params}).ok
    sample["routed_experts"] |= change
    response = send(target, "/generate", {"prompts": [{"samples": [sample]}], "params": params})
    assert response.status_code == 400 and "routed_experts" in response.text


def test_malformed_buckets_are_refused_by_name(target):
    factor = PIECE | {"name": f"{Q}.lora_A", "shape": [2, 48], "rows": 2}
    cases = [({}, [PIECE, PIECE], 192), ({}, [PIECE], 191), ({}, [factor], 384), ({Q: 3}, [factor], 384)]
    cases += [({Q: 2}, [factor], 383), ({}, [PIECE | {"shape": [2**62] * 40}], 192)]
    cases += [({}, [PIECE | {name: 2**63 - 1}], 192) for name in ("first_row", "rows", "offset")]
    cases += [({}, [PIECE | {"dtype": dtype}], 192) for dtype in ("", "load", "complex64", "float64")]
    for adapter, pieces, size in cases:
        with open_sync(target, adapter=adapter) as sync_id:
            data = base64.b64encode(bytes(size)).decode()
            response = send(target, "/sync/put", {"sync_id": sync_id, "pieces": pieces, "data": data})
            assert response.status_code == 422 and pieces[0]["name"] in response.text, (pieces, response.text)
            assert send(target, "/sync/commit", {"sync_id": sync_id}).status_code == 422


def test_named_policies_have_limits_and_cannot_write_over_the_base_that_they_share(target):
    for name in target.client.status().policies:
        target.client.drop_policy(name)
    names = [f"<b>{index}\n/é" for index in range(MAX_POLICIES)]
    for name in names:
        target.client.snapshot(name)
    response = send(target, "/snapshot", {"policy": "one more"})
    assert response.status_code == 409 and str(MAX_POLICIES) in response.text
    assert send(target, "/v1/completions", {"model": names[-1], "prompt": [5], "max_tokens": 1}).ok
    for name in ("", "x" * 257, "absent"):
        response = send(target, "/generate", {"prompts": [[5]], "params": {"policy": name}})
        assert response.status_code == 400 and "policy" in response.text
        assert send(target, "/v1/completions", {"model": name, "prompt": [5]}).status_code == 404

    for policy in (None, names[0]):  # weights that the sync has not announced
        with open_sync(target, stages_later=True, policy=policy) as sync_id:
            assert send(target, "/drop_policy", {"policy": names[0]}).status_code == 409
            data = base64.b64encode(bytes(192)).decode()
            response = send(target, "/sync/put", {"sync_id": sync_id, "pieces": [PIECE], "data": data})
            assert response.status_code == 422 and "/sync/stage" in response.text
    for name in names:
        target.client.drop_policy(name)


def test_a_group_that_cannot_be_formed_is_refused(target):
    good = good_bodies(target)["/sync/connect"][0]["rendezvous"]
    for change, name in (({"first_rank": 2}, "size"), ({"backend": "nccl"}, "NCCL")):
        with open_sync(target) as sync_id:
            response = send(target, "/sync/connect", {"sync_id": sync_id, "rendezvous": good | change})
        assert 400 <= response.status_code < 500 and name in response.text, response.text


def raw(target, request):
    address = urlsplit(target.url)
    with socket.create_connection((address.hostname, address.port), timeout=SECONDS) as connection:
        connection.sendall(request)
        return int(connection.recv(4096).split()[1])


def test_broken_bodies_on_every_route(target):
    good = good_bodies(target)
    for path in POSTS:
        whole = json.dumps(good.get(path, [{}])[0]).encode()
        for body in (*(whole[:cut] for cut in range(1, len(whole), 7)), b"\xff\xfe", b'"\\ud800"', b"null", b"7"):
            assert send(target, path, body).status_code == 400, (path, body)
        assert send(target, path, b"not gzip", **{"Content-Encoding": "gzip"}).status_code == 400
        target.http.close()  # the server has closed that connection
        head = "POST {path} HTTP/1.1\r\nHost: localhost\r\nX-Api-Key: {api_key}\r\n"
        head = head.format(**target.recording | {"path": path.format(name=target.recording["recording_id"])}).encode()
        assert raw(target, head + b"Content-Length: 300000000\r\n\r\n") == 413
        assert raw(target, head + b"Transfer-Encoding: chunked\r\n\r\nzz\r\n") == 400
    with socket.create_connection(("127.0.0.1", urlsplit(target.url).port)) as connection:  # it leaves no traceback
        connection.sendall(head + b"Content-Length: 10\r\n\r\n{")
        assert target.client.status()
    assert raw(target, head + b"Content-Length: 10\r\n\r\n{") == 408
    assert raw(target, b"GET /v1/models/%ff%00 HTTP/1.1\r\nHost: localhost\r\n\r\n") == 404
    assert raw(target, b"GET /\xff HTTP/1.1\r\nHost: localhost\r\n\r\n") in (400, 404)
    bomb = gzip.compress(bytes(300 << 20), 1)
    assert send(target, "/generate", bomb, **{"Content-Encoding": "gzip"}).status_code == 413
    target.http.close()
    announces_much = b"\x81\xa7prompts\xdd\xff\xff\xff\xff"
    assert send(target, "/generate", announces_much, **{"Content-Type": "application/msgpack"}).status_code == 400
