"""Snapshots and named adapters in real engines, against transformers and PEFT."""

import asyncio
import copy
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from msgspec.structs import replace
from support import (
    LONG,
    PROMPTS,
    advance,
    assert_serves,
    bits,
    gaps,
    generating,
    ranks_under,
    saved,
    tiny_model,
    wait_until,
)
from support.adapters import adapted, trained_bytes
from support.families import build

from rollout import Adapter, Engine, InvalidRequest, InvalidState, SamplingParams, SyncError
from trainer_bridge import AsyncRolloutClient

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

BRIEF = SamplingParams(n=2, max_tokens=5, seed=0, ignore_eos=True)


@pytest.fixture(autouse=True)
def drop_policies(request):
    shared = [request.getfixturevalue(name) for name in ("engine", "client", "either") if name in request.fixturenames]
    yield
    for engine in shared:
        for name in engine.status().policies:
            engine.drop_policy(name)


def on(policy, params=BRIEF):
    return replace(params, policy=policy)


def alone(trainer):
    return Adapter(peft.get_peft_model_state_dict(trainer), trainer.peft_config["default"])


def sharing(engine):
    return {name: policy.shares_base for name, policy in engine.status().policies.items()}


def assert_all_serve(engine, models, prompts=PROMPTS[1:], params=BRIEF):
    """Gives every policy the same prompts in one call. Returns each one's samples."""
    pairs = [(prompt, on(name, params)) for prompt in prompts for name in models]
    samples = engine.generate(*zip(*pairs, strict=True))
    by_policy = {name: [each for each in samples if pairs[each.prompt_index][1].policy == name] for name in models}
    for name, model in models.items():
        assert max(gaps(model, sample).max() for sample in by_policy[name]) < 1e-3, name
    return by_policy


def test_eight_adapters_and_the_base_share_steps_and_each_matches_peft(engine, model):
    engine.snapshot("base")
    targets = ["all-linear", ["q_proj", "v_proj"], ["k_proj", "down_proj", "lm_head"]]
    models = {"base": model}
    for seed, name in enumerate([None, *"abcdefg"]):
        models[name] = adapted(tiny_model(), seed, r=[4, 16, 35][seed // 3], target_modules=targets[seed % 3])
        report = engine.update_weights(models[name], policy=name)
        assert (report.policy, report.version, report.bytes) == (name, 1, trained_bytes(models[name]))
    assert all(sharing(engine).values())

    together = assert_all_serve(engine, models)
    for name in (None, "base", "e"):
        assert {version for sample in together[name] for version in sample.weight_versions} == {name != "base"}
        sample = together[name][-1]
        engine.flush_cache()
        assert bits(engine.generate([sample.prompt_ids], replace(on(name), n=1, seed=sample.seed))) == bits([sample])
        assert engine.score([sample], on(name))[0].logprobs == sample.logprobs


def test_a_snapshot_keeps_its_weights_and_its_version_and_takes_memory_only_when_it_must(either, model, other):
    first = adapted(tiny_model())
    either.update_weights(first, version=7)
    assert either.snapshot("old").version == 7
    assert either.status().policies["old"].fingerprint == either.status().fingerprint
    either.update_weights(second := adapted(tiny_model(), seed=1))
    assert_all_serve(either, {"old": first, None: second})
    either.update_weights(model)  # all the weights come, and turn out to be the same
    assert sharing(either) == {"old": True}

    either.update_weights(other, version=20)
    assert sharing(either) == {"old": False}
    samples = assert_all_serve(either, {"old": first, None: other})
    assert (samples["old"][0].weight_versions, samples[None][0].weight_versions) == ([7] * 5, [20] * 5)
    assert {v for delta in either.stream(PROMPTS[:1], on("old")) for v in delta.weight_versions} == {7}

    assert either.update_weights(alone(second), policy="old").version == 8  # over the base that it has kept
    assert_all_serve(either, {"old": second, None: other})
    either.update_weights(model)
    assert sharing(either) == {"old": True}
    either.snapshot("old")
    assert_all_serve(either, {"old": model, None: model})


@pytest.mark.parametrize("in_flight", ["recompute", "keep", "wait", "abort"])
def test_a_live_sync_leaves_a_snapshots_samples_alone(engine, model, other, in_flight):
    engine.snapshot("reference")
    with generating(engine, PROMPTS[1:2], on("reference", LONG)) as future:
        before = engine.status()
        engine.update_weights(other, in_flight=in_flight)
        advance(engine, 6)
        engine.pause()
        after = engine.status()
        engine.abort()
    assert after.running == 3
    assert after.computed_tokens - before.computed_tokens <= after.generated_tokens - before.generated_tokens + 3
    for sample in future.result():
        assert set(sample.weight_versions) == {0} and gaps(model, sample).max() < 1e-3


def test_a_policy_is_replaced_and_dropped_under_its_samples(engine, model):
    trainers = {version: adapted(tiny_model(), version) for version in (1, 2)}
    engine.update_weights(trainers[1], policy="critic")
    with generating(engine, PROMPTS[:2], on("critic", LONG)) as future, ThreadPoolExecutor(1) as pool:
        live = pool.submit(engine.generate, PROMPTS[:1], LONG)
        engine.update_weights(trainers[2], policy="critic")
        advance(engine)
        engine.drop_policy("critic")
        samples = future.result()
        wait_until(lambda: engine.status().running == 3)
        engine.abort()
    for sample in samples:
        assert (sample.finish_reason, sample.error) == ("error", "policy 'critic' was dropped")
        assert set(sample.weight_versions) == {1, 2}
        for version, trainer in trainers.items():
            assert gaps(trainer, sample)[torch.tensor(sample.weight_versions) == version].max() < 1e-3
    assert all(gaps(model, sample).max() < 1e-3 for sample in live.result() if sample.token_ids)
    for call in (lambda: engine.generate(PROMPTS, on("critic")), lambda: engine.drop_policy("critic")):
        with pytest.raises(InvalidRequest, match="'critic' does not exist"):
            call()


def test_a_policy_may_bring_weights_of_its_own_and_a_bad_sync_changes_nothing(client, model, other):
    client.update_weights(other, policy="teacher", transport="broadcast")
    tuned = adapted(tiny_model(), modules_to_save=["norm"])
    for name, parameter in tuned.named_parameters():
        parameter.data.mul_(2 if "modules_to_save" in name else 1)
    assert client.update_weights(tuned, policy="tuned", transport="http").bytes < 2 * trained_bytes(tuned)
    before = client.status()
    bad = model.state_dict() | {"model.norm.weight": torch.full((48,), torch.nan)}
    for name in ("teacher", "new"):
        with pytest.raises(SyncError, match="NaN"):
            client.update_weights(bad, policy=name)
    with pytest.raises(InvalidRequest, match="live policy's name"):
        client.snapshot("default")
    assert (client.status().policies, client.status().version) == (before.policies, 0)
    assert sharing(client) == {"teacher": False, "tuned": False}
    assert_all_serve(client, {None: model, "teacher": other, "tuned": tuned})


def test_a_peft_folder_needs_no_base_on_disk(client, server, tiny_folder, tmp_path):
    trainer = adapted(tiny_model())
    saved(trainer, tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_text()) | {"base_model_name_or_path": "/elsewhere"}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))

    async def load():
        async with AsyncRolloutClient(server.url) as other_client:
            await other_client.snapshot("gone")
            await other_client.drop_policy("gone")
            return await other_client.update_weights_from_disk(tmp_path, policy="org/critic")

    assert asyncio.run(load()).bytes == trained_bytes(trainer)
    client.update_weights_from_disk(tiny_folder, policy="whole")
    assert sharing(client) == {"org/critic": True, "whole": True}

    openai = pytest.importorskip("openai")  # a machine that runs `make gpu-check` may lack it
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as api:
        assert [each.id for each in api.models.list()][1:] == ["org/critic", "whole"]
        (sample,) = assert_serves(client, trainer, replace(on("org/critic"), n=1, ignore_eos=False), PROMPTS[:1])
        reply = api.completions.create(model="org/critic", prompt=PROMPTS[0], max_tokens=5, seed=0, logprobs=0)
        assert (reply.model, reply.choices[0].logprobs.token_logprobs) == ("org/critic", sample.logprobs)
        with pytest.raises(openai.NotFoundError, match="org/critic"):
            api.completions.create(model="gone", prompt=PROMPTS[0])


@pytest.mark.parametrize("discard", [False, True])
def test_policies_outlast_a_sleep_that_discards_the_live_weights(engine, model, other, discard):
    engine.update_weights(other, policy="teacher")
    engine.update_weights(critic := adapted(tiny_model()), policy="critic")
    for live in (model, tiny_model(seed=2)):
        engine.sleep(discard_weights=discard)
        if discard:
            with pytest.raises(InvalidState, match="no whole set"):
                engine.snapshot("late")
        engine.update_weights(live)
        engine.snapshot("asleep")
        engine.wake()
        assert sharing(engine) == {"teacher": False, "critic": live is model, "asleep": True}
        assert_all_serve(engine, {None: live, "asleep": live, "teacher": other, "critic": critic}, PROMPTS[:1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [("qwen3_moe", {"tp_size": 2, "staging": False}), ("qwen3_5_text", {"kv_cache_tokens": 512}), ("gpt2", {})],
)
def test_experts_states_ranks_and_transformers_own_code(family, options, device, tmp_path):
    with Engine(saved(build(family), tmp_path / "base"), device=device, **options) as engine:
        before = engine.generate(PROMPTS[1:2], BRIEF)
        engine.snapshot("base")
        models = {"base": build(family)}
        for seed, name in enumerate([None, "sent", "saved"]):
            models[name] = adapted(build(family), seed, r=3 + seed)
            if name == "saved":
                engine.update_weights_from_disk(saved(models[name], tmp_path / name), policy=name)
            else:
                engine.update_weights(models[name], policy=name)
        assert all(sharing(engine).values())
        together = assert_all_serve(engine, models)
        if device == "cpu" and family != "gpt2":  # the others' adapters leave the bits of a row without one alone
            assert bits(together["base"][:2]) == bits(before)
        if not engine.status().staging:  # a sync that fails in place costs the live weights, and no others
            with pytest.raises(SyncError, match="Missing"):
                engine.update_weights(iter(list(build(family, 1).state_dict().items())[:4]))
        engine.update_weights(other := build(family, 1))
        assert_all_serve(engine, models | {None: other})


@pytest.mark.slow
def test_a_replica_that_returns_serves_a_policy_only_once_it_has_it(tiny_folder, model, other, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "pool")
    with Engine(folder, device="cpu", dp_size=2, max_running=4) as pool:
        pool.snapshot("reference")
        pool.update_weights(critic := adapted(copy.deepcopy(model)), policy="critic")
        pool.update_weights(other)
        models = {None: other, "reference": model, "critic": critic}
        assert_all_serve(pool, models)

        ranks_under(model=str(folder))[0].kill()
        wait_until(lambda: "stale" in [replica.state for replica in pool.status().replicas], seconds=120)
        pool.update_weights(other)
        assert [replica.state for replica in pool.status().replicas] == ["serving"] * 2
        # The one that has returned lacks the critic's base, so the adapter must not go over the live one there.
        models["critic"] = adapted(copy.deepcopy(model), seed=1)
        assert pool.update_weights(alone(models["critic"]), policy="critic").version == 2
        assert_all_serve(pool, models, PROMPTS)

        assert pool.update_weights(models["critic"], policy="critic").version == 3
        pool.drop_policy("reference")
        assert list(pool.status().policies) == ["critic"]
        assert_all_serve(pool, {"critic": models["critic"]}, PROMPTS)
        with pytest.raises(InvalidRequest, match="does not exist"):
            pool.generate(PROMPTS, on("reference"))
