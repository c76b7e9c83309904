"""A KV cache that grows and lends its pages to a sync, in whole engines on simulated GPUs, against transformers.

Run it with SIMULATED_GPU_KERNELS=reference, since these weights and samples are too many for the interpreter.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from msgspec.structs import replace
from support import VOCAB, assert_serves, gaps, saved, tiny_model, wait_until
from support.families import build

from rollout import Engine, InvalidState, SamplingParams, SyncError

pytestmark = [pytest.mark.gpu_sim, pytest.mark.timeout(900)]

GPU_BYTES = 5 << 30
MB = 1 << 20


def assert_serves_seed(engine, seed):
    assert_serves(engine, moe_model(seed), SamplingParams(n=2, max_tokens=2, seed=0), prompts=[[5, 6, 7]])


def moe_model(seed):
    """Its pages are large, so that few tokens fill a cache. Its experts have padding, which must stay zeros."""
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 21}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 64}
    return tiny_model("qwen3_moe", seed, **experts, **heads)


@pytest.fixture(scope="module")
def others(tmp_path_factory):
    """The file that says how much of each GPU other processes hold."""
    file = tmp_path_factory.mktemp("gpu") / "others"
    file.write_text("0")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SIMULATED_GPU_BYTES", str(GPU_BYTES))
        patch.setenv("SIMULATED_GPU_OTHERS", str(file))
        yield file


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(moe_model(0), tmp_path_factory.mktemp("moe"))


@pytest.fixture(scope="module")
def engine(folder, others):
    """Two ranks, whose cache lends 20 of its 25 pages."""
    with Engine(folder, tp_size=2, kv_cache_tokens=768, max_running=32, timeout=600) as engine:
        yield engine


def sync_under(engine, sync, num_samples=2, prompt_tokens=34, max_tokens=24, cached=(1, 2, 3)):
    """Calls `sync` while samples are paused after their first tokens. Returns them, and the number of preemptions."""
    prompts = [[(seed * 31 + i * (seed + 1)) % VOCAB for i in range(prompt_tokens)] for seed in range(num_samples)]
    params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, seed=0, return_routed_experts=True)
    # Cached prefixes take the pages that are never lent, so the samples get pages that a sync has to empty.
    for token in cached:
        engine.generate([[token] * 34], SamplingParams(max_tokens=1))
    before = engine.status()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(engine.generate, prompts, params)
        wait_until(lambda: engine.status().generated_tokens > before.generated_tokens, seconds=120)
        engine.pause()
        assert engine.status().running == num_samples
        sync()
        engine.resume()
        return future.result(), engine.status().preemptions - before.preemptions


def assert_each_token_is_of_its_version(samples, models):
    for sample in samples:
        by_version = {version: gaps(model, sample) for version, model in models.items()}
        assert sample.finish_reason == "length"
        assert all(by_version[version][index] < 1e-3 for index, version in enumerate(sample.weight_versions))


def test_a_failed_sync_moves_the_pages_of_running_samples_and_leaves_the_old_version_serving(engine):
    version = engine.update_weights(moe_model(1)).version

    def fail_while_generating():
        with pytest.raises(SyncError, match="Missing"), engine.sync() as sync:
            for name, tensor in list(moe_model(2).state_dict().items())[:-2]:
                sync.put(name, tensor)
            generated = engine.status().generated_tokens
            engine.resume()
            wait_until(lambda: engine.status().generated_tokens > generated + 2, seconds=120)

    samples, preemptions = sync_under(engine, fail_while_generating)
    undisturbed, _ = sync_under(engine, lambda: None)
    assert preemptions == 0
    assert_each_token_is_of_its_version(samples, {version: moe_model(1)})
    assert [sample.routed_experts for sample in samples] == [sample.routed_experts for sample in undisturbed]


def test_a_sync_under_a_nearly_full_cache_preempts_what_does_not_fit(engine):
    old = engine.update_weights(moe_model(3)).version
    sizes = {"num_samples": 22, "prompt_tokens": 2, "max_tokens": 8}  # each takes one page
    samples, preemptions = sync_under(engine, lambda: engine.update_weights(moe_model(4)), **sizes)
    assert preemptions == 22 - 5
    assert {version for sample in samples for version in sample.weight_versions} == {old, old + 1}
    assert_each_token_is_of_its_version(samples, {old: moe_model(3), old + 1: moe_model(4)})


def test_kept_kv_survives_the_loan_of_its_pages(engine):
    old = engine.update_weights(moe_model(5)).version
    samples, preemptions = sync_under(engine, lambda: engine.update_weights(moe_model(5), in_flight="keep"))
    assert preemptions == 0
    assert_each_token_is_of_its_version(samples, {old: moe_model(5), old + 1: moe_model(5)})


def test_a_small_partial_sync_borrows_nothing(engine):
    old = engine.update_weights(moe_model(3)).version
    changed = moe_model(3)
    changed.model.norm.weight.data *= 2
    tensors = [("model.norm.weight", changed.model.norm.weight.data)]
    sizes = {"num_samples": 8, "prompt_tokens": 2, "max_tokens": 16}
    samples, preemptions = sync_under(engine, lambda: engine.update_weights_from_tensor(tensors), **sizes)
    assert preemptions == 0
    assert_each_token_is_of_its_version(samples, {old: moe_model(3), old + 1: changed})


def test_a_staged_sync_may_begin_asleep_and_end_awake(engine, folder):
    engine.sleep()
    assert engine.update_weights_from_disk(folder).staged
    tensors = list(moe_model(6).state_dict().items())
    with engine.sync() as sync:
        for name, tensor in tensors[:5]:
            sync.put(name, tensor)
        engine.wake()
        assert_serves_seed(engine, 0)
        for name, tensor in tensors[5:]:
            sync.put(name, tensor)
    assert_serves_seed(engine, 6)


def test_a_cache_grows_at_a_wake_as_far_as_a_trainer_lets_it(folder, others):
    others.write_text(str(2200 * MB))
    with Engine(folder, timeout=600) as engine:
        least = engine.status().kv_cache_tokens
        assert_serves_seed(engine, 0)
        assert engine.status().kv_cache_tokens == least
        sizes = []
        for held in (2200, 2400):
            engine.sleep()
            others.write_text(str(GPU_BYTES - 20 * MB))
            with pytest.raises(InvalidState, match="stays asleep"):
                engine.wake()
            others.write_text(str(held * MB))
            engine.wake()
            assert_serves_seed(engine, 0)
            sizes.append(engine.status().kv_cache_tokens)
    others.write_text("0")
    token_bytes = 2 * 2 * 4 * 256 * torch.float32.itemsize
    assert least < sizes[1] == pytest.approx(sizes[0] - 200 * MB / token_bytes, abs=64)


def test_ranks_that_have_their_gpus_to_themselves_grow_at_the_first_request(folder, others, monkeypatch):
    monkeypatch.setenv("SIMULATED_GPU_BYTES", str(2500 * MB))
    with Engine(folder, tp_size=2, timeout=600) as engine:
        least = engine.status().kv_cache_tokens
        assert_serves_seed(engine, 0)
        assert engine.status().kv_cache_tokens > 3 * least
        assert engine.update_weights(moe_model(1)).staged
        assert_serves_seed(engine, 1)


def hybrid_model(seed):
    """A state takes 1 MB in each layer, so that the driver's granules let a sync borrow states."""
    heads = {"linear_num_value_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256}
    return build("qwen3_5_moe_text", seed, max_position_embeddings=256, **heads)


def test_states_grow_sleep_and_are_lent_with_the_pages(others, tmp_path, monkeypatch):
    monkeypatch.setenv("SIMULATED_GPU_BYTES", str(2400 * MB))
    with Engine(saved(hybrid_model(0), tmp_path), timeout=600) as engine:
        before = engine.status()
        old = before.version
        sizes = {
            "num_samples": 4,
            "prompt_tokens": 3,
            "max_tokens": 12,
            "cached": (),
        }  # so they get states that are lent
        samples, _ = sync_under(engine, lambda: engine.update_weights(hybrid_model(0), in_flight="keep"), **sizes)
        assert_each_token_is_of_its_version(samples, {old: hybrid_model(0), old + 1: hybrid_model(0)})
        grown = engine.status()
        assert grown.kv_cache_tokens > before.kv_cache_tokens and grown.recurrent_states > before.recurrent_states
        assert grown.recurrent_states_used == 0
        engine.sleep()
        assert engine.update_weights(hybrid_model(2)).staged
        engine.wake()
        assert_serves(engine, hybrid_model(2), SamplingParams(n=2, max_tokens=2, seed=0), prompts=[[5, 6, 7]])


def test_a_snapshots_weights_come_out_of_a_grown_cache_or_the_sync_is_refused(folder, others, monkeypatch):
    monkeypatch.setenv("SIMULATED_GPU_BYTES", str(3000 * MB))
    params = SamplingParams(n=2, max_tokens=2, seed=0, policy="reference")
    with Engine(folder, timeout=600) as engine:
        least = engine.status().kv_cache_tokens
        engine.snapshot("reference")
        grown = engine.status().kv_cache_tokens
        others.write_text(str(1700 * MB))  # most of the headroom
        samples, _ = sync_under(engine, lambda: engine.update_weights(moe_model(1)))
        assert_each_token_is_of_its_version(samples, {0: moe_model(0), 1: moe_model(1)})
        assert least <= engine.status().kv_cache_tokens < grown

        engine.snapshot("second")
        others.write_text(str(2500 * MB))
        with pytest.raises(InvalidState, match="no memory for the weights that named policies keep"):
            engine.update_weights(moe_model(2))
        assert_serves_seed(engine, 1)
        others.write_text("0")
        engine.sleep(discard_weights=True)
        engine.update_weights(moe_model(2))
        engine.wake()
        assert_serves(engine, moe_model(0), params, prompts=[[5, 6, 7]])
        assert_serves(engine, moe_model(1), replace(params, policy="second"), prompts=[[5, 6, 7]])
