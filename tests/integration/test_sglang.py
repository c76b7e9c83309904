"""SGLang's dialect, driven as its trainers drive it, against transformers."""

import base64
import json
import subprocess
import sys
from array import array
from types import SimpleNamespace

import numpy as np
import pytest
import requests
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import (
    PROMPTS,
    ROLLOUT,
    SMOL,
    assert_serves,
    gaps,
    saved,
    serving,
    sglang_trainer,
    tiny_model,
    true_distributions,
    wait_until,
)
from support.families import build, true_routes
from support.namespaces import ADDRESSES, hosts
from support.sglang_trainer import Trainer, buckets
from transformers import AutoTokenizer

from rollout import SamplingParams
from rollout.server.compat.openai.completions import CompletionBody
from rollout.server.compat.sglang import control
from rollout.server.compat.sglang.generate_body import GenerateBody, Sampling
from trainer_bridge import RolloutClient

PROMPT, NORM = PROMPTS[0], "model.norm.weight"
ENDLESS = {"max_new_tokens": 4000, "ignore_eos": True}


@pytest.fixture
def http(server, client):
    return Trainer(server.url)


@pytest.fixture
def trainer(http):
    http.join()
    yield http
    http.leave()


def sample_of(prompt, result):
    entries = result["meta_info"]["output_token_logprobs"]
    assert [id for _, id, _ in entries] == result["output_ids"]
    return SimpleNamespace(prompt_ids=prompt, token_ids=result["output_ids"], logprobs=[entry[0] for entry in entries])


def assert_drawn_by(models, prompt, result, params=None):
    """Each token, by the model that its span names. Returns the names."""
    spans, sample = result["meta_info"]["weight_versions"], sample_of(prompt, result)
    assert [0, *(span["end"] for span in spans)] == [*(span["start"] for span in spans), len(sample.token_ids)]
    for span in spans:
        assert gaps(models[span["version"]], sample, params)[span["start"] : span["end"]].max() < 1e-3
    assert result["meta_info"]["weight_version"] == spans[-1]["version"]
    return [span["version"] for span in spans]


def assert_now(http, name, model):
    assert_drawn_by({name: model}, PROMPT, http.generate(PROMPT, max_new_tokens=6))
    assert http.get("/get_weight_version").json()["weight_version"] == name


def start(http, client, **sampling):
    """A request that has its first tokens."""
    before = client.status().generated_tokens
    running = http.pool.submit(http.generate, PROMPT, **ENDLESS | sampling)
    wait_until(lambda: client.status().generated_tokens > before + 2)
    return running


def stop_soon(http, client, running):
    before = client.status().generated_tokens
    wait_until(lambda: client.status().generated_tokens > before + 3)
    http.call("/abort_request", abort_all=True)
    return running.result()


def test_logprobs_are_after_temperature_and_before_the_filters(http, model):
    sampling = {"max_new_tokens": 5, "temperature": 0.7, "top_k": 3, "n": 2, "ignore_eos": True, "sampling_seed": 1}
    body = {"input_ids": PROMPTS, "sampling_params": sampling, "rid": "r", "return_sampling_mask": True}
    results = http.call("/generate", **body, return_logprob=True, top_logprobs_num=2)
    assert [result["meta_info"]["id"] for result in results] == ["r_0", "r_0", "r_1", "r_1", "r_2", "r_2"]
    for index, result in enumerate(results):
        sample, meta = sample_of(PROMPTS[index // 2], result), result["meta_info"]
        assert_drawn_by({"0": model}, sample.prompt_ids, result, SamplingParams(temperature=0.7))
        assert (meta["finish_reason"], meta["prompt_tokens"]) == (
            {"type": "length", "length": 5},
            len(sample.prompt_ids),
        )
        best = true_distributions(model, sample, SamplingParams(temperature=0.7)).topk(3)
        assert [[id for _, id, _ in top] for top in meta["output_top_logprobs"]] == best.indices[:, :2].tolist()
        assert meta["output_token_sampling_mask"] == best.indices.sort().values.tolist()
        sample.logprobs = meta["output_token_sampling_logprobs"]
        assert gaps(model, sample, SamplingParams(temperature=0.7, top_k=3)).max() < 1e-3


def test_slime_gets_the_nucleus_with_logprobs_within_it(http, model):
    result = http.generate(PROMPT, max_new_tokens=4, top_p=0.3, custom_params={"return_top_p_token_ids": True})
    assert_drawn_by({"0": model}, PROMPT, result, SamplingParams(top_p=0.3))
    ids, offsets = (array("i", base64.b64decode(result["meta_info"][f"top_p_token_{n}"])) for n in ("ids", "offsets"))
    for at, row in enumerate(true_distributions(model, sample_of(PROMPT, result), SamplingParams(top_p=0.3))):
        assert list(ids[offsets[at] : offsets[at + 1]]) == row.isfinite().nonzero().flatten().tolist()


@pytest.mark.parametrize("first", [0, 70])
def test_a_prompt_can_be_scored_alone(http, model, first):
    prompt, fields = PROMPTS[1], {"return_logprob": True, "logprob_start_len": first, "top_logprobs_num": 3}
    result = http.call("/generate", input_ids=prompt, sampling_params={"max_new_tokens": 0}, **fields)
    (none, *scores), ids, _ = zip(*result["meta_info"]["input_token_logprobs"], strict=True)
    assert (none, list(ids), result["output_ids"]) == (None, prompt[first:], [])
    scored = SimpleNamespace(prompt_ids=prompt[: first + 1], token_ids=prompt[first + 1 :], logprobs=scores)
    assert gaps(model, scored).max() < 1e-3
    none, *tops = result["meta_info"]["input_top_logprobs"]
    likeliest = true_distributions(model, scored).topk(3).indices.tolist()
    assert none is None and [[id for _, id, _ in top] for top in tops] == likeliest


def test_streams_are_cumulative_and_a_long_prompt_fails_alone(http):
    token = http.generate(PROMPT, sampling_seed=3, ignore_eos=True)["output_ids"][5]
    each = [{"sampling_seed": 3, "stop_token_ids": [token]}, {}]
    body = {"input_ids": [PROMPT, [5] * 4096], "sampling_params": each, "rid": ["a", "b"], "return_logprob": True}
    stopped, long = http.call("/generate", **body)
    assert stopped["meta_info"]["finish_reason"] == {"type": "stop", "matched": token}
    assert long["meta_info"]["finish_reason"]["type"] == "abort" and "4096" in str(long["meta_info"]["finish_reason"])
    *events, done = http.post("/generate", **body, stream=True).text.strip().split("\n\n")
    chunks = [chunk for event in events if (chunk := json.loads(event.removeprefix("data: "))).pop("index") == 0]
    assert (done, chunks[-1]) == ("data: [DONE]", stopped)


def test_each_chunk_is_the_start_of_the_whole_result(http):
    sampling = {"max_new_tokens": 500, "ignore_eos": True, "top_k": 3, "sampling_seed": 1}
    body = {"input_ids": PROMPT, "sampling_params": sampling, "rid": "a", "return_logprob": True}
    body |= {"top_logprobs_num": 2, "return_sampling_mask": True}
    events = http.post("/generate", **body, stream=True).text.strip().split("\n\n")[:-1]
    *parts, last = (json.loads(event.removeprefix("data: ")) for event in events)
    assert parts and last == http.call("/generate", **body) and len(last["output_ids"]) == 500
    for part in parts:
        info, length = part["meta_info"], len(part["output_ids"])
        assert (info["finish_reason"], info["weight_versions"][-1]["end"]) == (None, length)
        assert part["output_ids"] == last["output_ids"][:length]
        for name in ("token_logprobs", "top_logprobs", "token_sampling_mask", "token_sampling_logprobs"):
            assert info[f"output_{name}"] == last["meta_info"][f"output_{name}"][:length]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"sampling_params": {"top_k": 0}}, "top_k"),
        ({"sampling_params": {"max_new_tokens": -1}}, "max_new_tokens"),
        ({"sampling_params": {"ebnf": "root ::= a"}}, "ebnf"),
        ({"sampling_params": {"regex": "a+"}}, "regex"),
        ({"sampling_params": [{"min_new_tokens": 300}]}, "min_new_tokens"),
        ({"sampling_params": [{}, {}]}, "sampling_params"),
        ({"image_data": ["a.png"]}, "image_data"),
        ({"return_routed_experts": True}, "return_routed_experts"),
        ({"input_ids": [999]}, "input_ids"),
        ({"input_ids": [5] * 4096}, "input_ids"),
        ({"text": "both"}, "text"),
        ({"text": "a", "input_ids": None}, "tokenizer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_named(server, fields, named):
    response = Trainer(server.url).post("/generate", **{"input_ids": PROMPT} | fields)
    assert response.status_code == 400 and named in response.json()["error"]["message"]


SCALARS = st.none() | st.booleans() | st.integers(-2, 3) | st.sampled_from([0.5, 1e308, 10**400, -(2**64), "", "a"])
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("a"), inner), max_leaves=3
)


def fields_of(kind):
    return st.dictionaries(st.sampled_from(sorted({*kind.__struct_fields__, *kind.neutral_values})), VALUES, max_size=2)


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(fields_of(GenerateBody), fields_of(Sampling), fields_of(CompletionBody))
def test_no_body_is_a_server_error(http, top, sampling, completion):
    prompt = [5] * 4094
    for body in ({"sampling_params": sampling}, top):
        assert http.post("/generate", **{"input_ids": prompt} | body).status_code in (200, 400)
    assert http.post("/v1/completions", **{"prompt": prompt} | completion).status_code in (200, 400, 404)


def test_control_routes_refuse_in_their_own_shape(server):
    for route in control.CONTROL_PATHS:
        for data in (b"{", b"[]", b'{"nonsense": 1}'):
            response = requests.post(server.url + route, data, timeout=20)
            assert (response.status_code, response.json()["success"]) == (400, False)
    http, nobody = Trainer(server.url), {"names": [NORM], "dtypes": ["float32"], "shapes": [[48]]}
    assert "ipc" in http.post("/update_weights_from_tensor", serialized_named_tensors=["gAQu"]).json()["message"]
    assert "No group" in http.post("/update_weights_from_distributed", **nobody).json()["message"]
    assert "begin" in http.post("/end_weight_update").json()["message"]


def test_abort_takes_a_prefix_and_pause_aborts_by_default(http, client):
    http.call("/pause_generation", mode="in_place")
    asked = [http.pool.submit(http.call, "/generate", input_ids=PROMPT, rid=rid) for rid in ("ab", "ac", "b")]
    wait_until(lambda: http.get("/v1/loads").json()["loads"][0]["num_waiting_reqs"] == 3)
    http.call("/abort_request", rid="a")
    assert [each.result()["meta_info"]["finish_reason"]["type"] for each in asked[:2]] == ["abort"] * 2
    assert http.get("/get_load").json()[0]["num_reqs"] == 1
    http.call("/pause_generation")
    assert asked[2].result()["meta_info"]["weight_version"] == "0" and client.status().paused
    assert http.post("/flush_cache").json() is None and http.get("/flush_cache").ok and http.get("/health_generate").ok
    http.call("/continue_generation")


@pytest.mark.parametrize("load_format", [None, "flattened_bucket"])
def test_a_paused_update_is_named_for_each_token(trainer, client, model, other, load_format):
    running = start(trainer, client)
    trainer.call("/pause_generation", mode="retract")
    for bucket in buckets(other.state_dict(), 5):  # the tied head comes last, alone
        assert trainer.send(bucket, weight_version="new", load_format=load_format).json()["success"]
    trainer.call("/continue_generation")
    assert assert_drawn_by({"0": model, "new": other}, PROMPT, stop_soon(trainer, client, running)) == ["0", "new"]


def test_in_place_keeps_the_kv(trainer, client, other):
    running = start(trainer, client)
    trainer.call("/pause_generation", mode="in_place")
    trainer.send(other.state_dict(), weight_version="new")
    trainer.call("/continue_generation")
    result = stop_soon(trainer, client, running)
    first = result["meta_info"]["weight_versions"][1]["start"]
    assert gaps(other, sample_of(PROMPT, result))[first:].max() > 0.01
    assert_now(trainer, "new", other)


def test_nothing_between_begin_and_end_is_served_early(trainer, model, other):
    trainer.call("/begin_weight_update")
    for bucket in buckets(other.state_dict(), 8):
        assert trainer.send(bucket, weight_version="new").ok
        assert_now(trainer, "0", model)
    assert "unverified" in trainer.call("/end_weight_update")["message"]
    assert_now(trainer, "new", other)


@pytest.mark.parametrize("ending", ["complete", "flush_cache", "/flush_cache"])
def test_requests_wait_for_an_unpaused_update_that_says_more_is_coming(trainer, other, ending):
    first, *rest = buckets(other.state_dict(), 5)
    if ending != "complete":  # the trainer has frozen one tensor
        other.state_dict()[NORM].copy_(tiny_model().state_dict()[NORM])
        rest = buckets({name: value for bucket in rest for name, value in bucket.items() if name != NORM})
    trainer.send(first, flush_cache=False)
    waiting = trainer.pool.submit(trainer.generate, PROMPT, max_new_tokens=6)
    for bucket in rest:
        trainer.send(bucket, weight_version="new", flush_cache=ending == "flush_cache" and bucket is rest[-1])
    if ending == "/flush_cache":
        assert not waiting.done() and trainer.get("/flush_cache").ok
    assert assert_drawn_by({"new": other}, PROMPT, waiting.result()) == ["new"]


def test_requests_in_every_dialect_wait_for_an_update_with_no_marked_end(trainer, client, other):
    first, *rest = buckets(other.state_dict())
    assert "Received" in trainer.send(first).text
    waiting = trainer.pool.submit(trainer.generate, PROMPT, max_new_tokens=6)
    native = trainer.pool.submit(client.generate, [PROMPT], SamplingParams(max_tokens=6))
    for bucket in rest:
        assert trainer.send(bucket).ok
    name = waiting.result()["meta_info"]["weight_version"]
    assert name != "0" and assert_drawn_by({name: other}, PROMPT, waiting.result())
    assert gaps(other, native.result()[0]).max() < 1e-3


def test_a_name_is_given_again_only_to_the_same_weights(http, client, model, other, tmp_path):
    def load(weights, folder):
        http.call("/update_weights_from_disk", model_path=str(saved(weights, tmp_path / folder)), weight_version="ckpt")
        return http.generate(PROMPT, max_new_tokens=1)["meta_info"]["weight_version"]

    assert [load(other, "a"), load(other, "b")] == ["ckpt", "ckpt"]
    assert load(model, "c") == f"ckpt+{client.status().version}"


def test_a_query_that_would_change_a_route_is_refused(http, client):
    assert "mode=retract" in http.post("/pause_generation?mode=retract").json()["message"]
    assert not client.status().paused
    assert [http.get(f"/v1/loads?format={name}").status_code for name in ("json", "prometheus")] == [200, 400]
    assert http.get("/flush_cache?timeout=5").ok


def test_a_lone_bucket_waits_for_running_samples_and_is_served_once_quiet(trainer, client, model):
    running, changed = start(trainer, client, max_new_tokens=300), tiny_model()
    assert trainer.send({NORM: changed.state_dict()[NORM].mul_(2)}, weight_version="900").ok
    assert trainer.get("/get_weight_version").json()["weight_version"] == "900"
    assert assert_drawn_by({"0": model}, PROMPT, running.result()) == ["0"]
    assert_now(trainer, "900", changed)
    assert client.status().version == 900


def test_a_bucket_with_a_bad_body_spoils_its_update_and_frees_its_trainer(trainer, model, other):
    first, second, *_ = buckets(other.state_dict())
    trainer.call("/pause_generation")
    trainer.send(first)
    with pytest.raises(RuntimeError, match=r"(?i)connection|pair"):  # and not a timeout
        trainer.send(second, nonsense=1)
    assert "nonsense" in trainer.post("/continue_generation").json()["message"]
    trainer.call("/continue_generation")
    assert_now(trainer, "0", model)


def test_a_pause_may_come_between_the_last_bucket_and_the_end(trainer, client, model, other):
    trainer.call("/begin_weight_update")
    trainer.send(other.state_dict(), weight_version="late")
    running = start(trainer, client)  # only now, or it could end while the bucket is on its way
    trainer.call("/pause_generation", mode="retract")
    trainer.call("/end_weight_update")
    trainer.call("/continue_generation")
    assert_now(trainer, "late", other)
    trainer.call("/abort_request", abort_all=True)
    assert assert_drawn_by({"0": model, "late": other}, PROMPT, running.result()) == ["0", "late"]


def test_a_refused_bucket_spoils_its_update_but_not_the_next(trainer, client, model, other):
    first, second, *rest = buckets(other.state_dict())
    trainer.call("/pause_generation")
    trainer.send(first, weight_version="bad")
    refused = trainer.send({name: value * torch.nan for name, value in second.items()})
    assert refused.status_code == 400 and "NaN" in refused.json()["message"]
    for bucket in rest:
        trainer.send(bucket)
    refused = trainer.post("/continue_generation")
    assert refused.status_code == 400 and "NaN" in refused.json()["message"] and client.status().paused
    trainer.call("/continue_generation")
    assert_now(trainer, "0", model)
    trainer.call("/pause_generation")
    for bucket in (first, {"unknown": torch.ones(3)}, second, first, second, *rest):  # it starts again at once
        assert trainer.send(bucket, weight_version="good").ok == ("unknown" not in bucket)
    trainer.call("/continue_generation")
    assert_now(trainer, "good", other)


def test_an_update_that_starts_again_must_send_all_that_it_had(trainer, model, other):
    first, second, *_ = buckets(other.state_dict())
    trainer.call("/pause_generation")
    assert all(trainer.send(bucket).ok for bucket in (first, second, first))
    assert "begun again" in trainer.post("/continue_generation").json()["message"]
    assert all(trainer.send(bucket, weight_version="part").ok for bucket in (first, first, second))
    trainer.call("/continue_generation")
    model.load_state_dict(first | second, strict=False)
    assert_now(trainer, "part", model)


def test_an_update_that_is_never_ended_is_dropped_aloud(trainer, client, model):
    assert trainer.send({NORM: torch.ones(48)}, flush_cache=False).ok
    response = trainer.post("/generate", input_ids=PROMPT)
    assert response.status_code == 409 and "silent" in response.text
    assert not trainer.get("/flush_cache").ok
    assert_now(trainer, "0", model)


def test_a_trainer_that_meets_another_s_sync_does_not_hang(trainer, client, other):
    with client.sync() as sync:
        with pytest.raises(RuntimeError, match=r"Connection|closed"):
            trainer.send({NORM: torch.ones(48)})
        for name, tensor in other.state_dict().items():
            sync.put(name, tensor)
    assert_serves(client, other)


def test_a_name_given_later_never_reaches_tokens_of_other_weights(trainer, client, model, other):
    running = start(trainer, client)
    trainer.call("/pause_generation", mode="retract")
    trainer.call("/update_weight_version", new_version="early", abort_all_requests=False)
    trainer.send(other.state_dict())
    trainer.call("/update_weight_version", new_version="late", abort_all_requests=False)
    trainer.call("/continue_generation")
    assert assert_drawn_by({"0": model, "late": other}, PROMPT, stop_soon(trainer, client, running)) == ["0", "late"]


def test_memory_comes_back_in_stages_around_updates(trainer, client, model, other, tmp_path):
    trainer.call("/release_memory_occupation")
    trainer.call("/resume_memory_occupation", tags=["weights"])
    for bucket in buckets(other.state_dict()):
        assert trainer.send(bucket, weight_version="new").ok and client.status().asleep
    trainer.call("/resume_memory_occupation", tags=["kv_cache", "cuda_graph"])
    assert_now(trainer, "new", other)
    assert not trainer.post("/update_weights_from_disk", model_path=str(tmp_path), weight_version="none").ok
    assert_now(trainer, "new", other)
    trainer.call("/update_weights_from_disk", model_path=str(saved(model, tmp_path)), weight_version="disk")
    assert_now(trainer, "disk", model)


def assert_three_trainers_update(url, folder, within=()):
    models = {"1": tiny_model(seed=1), "2": tiny_model(seed=2), "update-3": tiny_model(seed=3)}
    for name, model in zip(("slime", "miles", "areal"), models.values(), strict=True):
        torch.save(model.state_dict(), folder / f"{name}.pt")
    output = subprocess.check_output([*within, sys.executable, sglang_trainer.__file__, url, folder], timeout=300)
    params = SamplingParams(temperature=sglang_trainer.TEMPERATURE)
    results = json.loads(output.splitlines()[-1])
    names = [assert_drawn_by(models, sglang_trainer.PROMPT, result, params) for result in results]
    assert names == [["1"], ["1", "2"], ["2"], ["update-3"]]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--tp", 2], ["--dp", 2], ["--tp-size", 2, "--no-staging"]], ids=str)
def test_slime_miles_and_areal_drive_two_ranks(tiny_folder, tmp_path, flags):
    with serving(f"--model-path={tiny_folder}", "--device", "cpu", *flags) as server:
        assert_three_trainers_update(server.url, tmp_path)


@pytest.mark.namespaces
def test_they_need_no_key_from_a_trusted_host_and_another_host_is_refused(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "eth0")
    flags = ["--device", "cpu", "--host", ADDRESSES[0], "--trusted-network", "fd00::/8"]
    flags += ["--trusted-network", f"{ADDRESSES[1]}/32"]
    ask = (
        "import sys, requests\n"
        "for route in ('/pause_generation', '/generate'):\n"
        "    response = requests.post(sys.argv[1] + route, json={}, headers={'X-Forwarded-For': sys.argv[2]})\n"
        "    print(response.status_code, response.text)"
    )
    with hosts() as (_, first, trusted, stranger), serving(tiny_folder, *flags, within=first) as server:
        command = [*stranger, sys.executable, "-c", ask, server.url, ADDRESSES[1]]
        answers = subprocess.check_output(command, text=True, timeout=100).splitlines()
        assert [answer[:3] for answer in answers] == ["401", "401"]
        assert all(f"{ADDRESSES[2]} is in no --trusted-network" in answer for answer in answers)
        assert_three_trainers_update(server.url, tmp_path, within=trusted)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "mixed"), [("deepseek_v3", [1, 2]), ("mixtral", [0, 1])])
def test_packed_experts_complete_an_update_and_routes_have_a_row_a_layer(tmp_path, family, mixed):
    other = build(family, 1)
    with serving(saved(build(family), tmp_path), "--device", "cpu") as server:
        trainer = Trainer(server.url)
        assert trainer.get("/server_info").json()["enable_return_routed_experts"] is True  # slime's routing replay
        trainer.join()
        replies = [trainer.send(b, flush_cache=False, weight_version="new").text for b in buckets(other.state_dict())]
        assert "Serving" in replies[-1] and "Serving" not in replies[0]
        if family == "deepseek_v3":  # its layer for predicting further tokens
            assert "nothing" in trainer.send({"model.layers.3.enorm.weight": torch.ones(48)}, flush_cache=False).text
        result = trainer.call(
            "/generate",
            input_ids=PROMPT,
            return_logprob=True,
            return_routed_experts=True,
            sampling_params={"max_new_tokens": 9},
        )
        trainer.leave()
    assert_drawn_by({"new": other}, PROMPT, result)
    routes = np.frombuffer(base64.b64decode(result["meta_info"]["routed_experts"]), np.int32)
    routes = routes.reshape(len(PROMPT + result["output_ids"]) - 1, other.config.num_hidden_layers, -1)
    np.testing.assert_array_equal(np.sort(routes[:, mixed]), true_routes(other, sample_of(PROMPT, result)))


@pytest.mark.slow
def test_launch_flags_take_effect_and_text_works(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    folder, texts = saved(tiny_model(vocab_size=len(tokenizer)), tmp_path), []
    flags = ["--tokenizer-path", SMOL, "--device", "cpu", "--random-seed", 5, "--context-length", 512]
    flags += ["--load-format", "auto", "--enable-memory-saver", "--skip-server-warmup", "--max-running-requests", 9]
    for fraction, tokens in ((0.0001, 512), (0.5, 9 * 512)):
        with serving(folder, *flags, "--mem-fraction-static", fraction) as server, RolloutClient(server.url) as client:
            http = Trainer(server.url)
            info = http.get("/get_server_info").json()
            assert (info["context_length"], info["max_total_num_tokens"], info["enable_memory_saver"]) == (
                512,
                tokens,
                True,
            )
            result = http.call("/generate", text="Once", return_logprob=True, return_text_in_logprobs=True)
            texts += [result["text"], client.generate(["Once"], SamplingParams(max_tokens=9))[0].text]
            assert result["text"] == tokenizer.decode(result["output_ids"], skip_special_tokens=True)
            assert result["text"].startswith(result["meta_info"]["output_token_logprobs"][0][2])
    assert texts[:2] == texts[2:] and not texts[0].startswith(texts[1])
    for bad, named in (
        ([], "MODEL"),
        (["a", "--model-path", "b"], "model_path"),
        (["a", "--load-format", "pt"], "load-format"),
    ):
        result = subprocess.run([*ROLLOUT, "serve", *bad], capture_output=True, text=True, timeout=60)
        assert result.returncode == 1 and named in result.stderr and "Traceback" not in result.stderr
