"""The memory plans of models with recurrent states or sliding windows, from their real configs."""

import functools
import random
import runpy
from dataclasses import replace

import pytest
import torch
from support import ROOT
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from rollout.kernels.reference import ReferenceOps
from rollout.models.decoder import Decoder
from rollout.models.registry import read_config
from rollout.models.sharding import Shard
from rollout.protocol.errors import StartupError
from rollout.protocol.options import EngineOptions
from rollout.scheduler.config import LEAST_STATES
from rollout.worker import memory_plan
from rollout.worker.memory_plan import MemoryNeeds, plan_memory

GB = 10**9
H100_BYTES = 85 * GB
ON_GPU = ReferenceOps(torch.device("cuda"), torch.bfloat16, torch.bfloat16)
ON_CPU = ReferenceOps(torch.device("cpu"), torch.bfloat16, torch.float32)
shapes = runpy.run_path(str(ROOT / "benchmarks" / "shapes.py"))


@pytest.fixture(scope="module")
def config_of(tmp_path_factory):
    @functools.cache
    def read(name):
        if shapes["SHAPES"][name]["model_type"] not in CONFIG_MAPPING:
            pytest.skip("needs a newer transformers")
        folder = tmp_path_factory.mktemp("config")
        shapes["save_config"](name, folder)
        return read_config(folder, trust_remote_code=False)

    return read


def needs_of(config, tp_size=1):
    return MemoryNeeds(EngineOptions(model=""), config, ON_GPU, tp_size)


@pytest.mark.parametrize(
    ("name", "published_billions"),
    [("Qwen3.5-35B-A3B", 35), ("gpt-oss-120b", 117), ("gemma-4-31B", 31), ("gemma-4-E4B", 7)],
)
def test_the_planned_weights_agree_with_transformers_count_of_parameters(config_of, name, published_billions):
    config = config_of(name)
    with torch.device("meta"):
        num_parameters = AutoModelForCausalLM.from_config(config.transformers_config).num_parameters()
    assert config.is_native and round(num_parameters / 1e9) == published_billions
    assert needs_of(config).weights == pytest.approx(2 * num_parameters, rel=0.01)
    assert needs_of(config, tp_size=2).weights == pytest.approx(num_parameters, rel=0.02)  # both ranks hold some


@pytest.mark.parametrize(
    ("name", "full_bytes", "window_bytes"),  # of a token: layers, keys and values, heads, their size, bfloat16
    [
        ("gpt-oss-120b", 18 * 2 * 8 * 64 * 2, 18 * 2 * 8 * 64 * 2),
        ("gemma-4-31B", 10 * 2 * 4 * 512 * 2, 50 * 2 * 16 * 256 * 2),
    ],
)
def test_a_page_holds_the_full_layers_or_as_many_bytes_of_window_layers(config_of, name, full_bytes, window_bytes):
    costs = needs_of(config_of(name)).costs
    assert costs.page == 32 * full_bytes
    assert costs.page * len(costs.limits.windows) == 32 * window_bytes


def test_steps_are_smaller_where_their_window_pages_would_crowd_out_a_long_sample(config_of):
    tight, roomy = (
        plan_memory(EngineOptions(model=""), config_of(name), ON_GPU, H100_BYTES).limits
        for name in ("gemma-4-31B", "gemma-4-E4B")
    )
    assert (tight.step_tokens, roomy.step_tokens) == (2048, 8192)
    assert tight.max_model_len > 16384


def test_a_state_holds_every_recurrent_layer_and_is_split_over_ranks(config_of):
    values = 30 * (32 * 128 * 128 + 3 * 8192)  # layers; each head's matrix, and the convolution's last inputs
    for tp_size in (1, 2):
        costs = needs_of(config_of("Qwen3.5-35B-A3B"), tp_size).costs
        assert tp_size * costs.state == pytest.approx(4 * values, rel=0.02)
        assert tp_size * costs.page == 32 * 10 * 2 * 2 * 256 * 2


@pytest.mark.parametrize("length", [256, 1024, 4096, 32768])
def test_the_default_division_runs_half_as_many_samples_as_the_best_one_for_their_length(config_of, length):
    config = config_of("Qwen3.5-9B")
    costs = needs_of(config).costs
    limits = plan_memory(EngineOptions(model=""), config, ON_GPU, H100_BYTES).limits
    running = min(limits.states, limits.pages // limits.pages_for(length))
    cache_bytes = limits.pages * costs.page + limits.states * costs.state
    assert cache_bytes > 50 * GB
    assert running >= 0.5 * (cache_bytes // (costs.state + limits.pages_for(length) * costs.page))


def random_options(rng):
    choices = {
        "max_model_len": [300, 5000, 100_000],
        "kv_cache_tokens": [4000, 200_000],
        "memory_fraction": [0.3, 1.0],
        "gpu_memory_utilization": [0.5],
        "colocated": [False],
        "max_running": [1, 40],
        "staging": [True, False],
    }
    return EngineOptions(model="", **{name: rng.choice(each) for name, each in choices.items() if rng.random() < 0.25})


@pytest.mark.parametrize("kind", ["states", "windows", "only windows", "growing states", "no KV"])
def test_any_plan_fits_and_lets_its_longest_sample_run(config_of, monkeypatch, kind):
    config = config_of("gemma-4-E4B" if "windows" in kind else "Qwen3.5-0.8B")
    if kind == "only windows":
        config = replace(config, layers=config.layers[:5])
    if kind == "no KV":
        config = replace(config, layers=config.layers[:3])
    model = Decoder(config, Shard(0, 1))
    if kind == "growing states":
        model.states.clear()
        model.own_state_bytes_per_token = 20_000
    monkeypatch.setattr(memory_plan, "model_of", lambda *_: model)
    rng = random.Random(0)
    num_plans = 0
    for _ in range(60):
        options, ops, free = random_options(rng), rng.choice([ON_CPU, ON_GPU]), rng.choice([12, 24, 80]) * GB
        try:
            plan = plan_memory(options, config, ops, free)
        except StartupError:
            continue
        num_plans += 1
        limits = plan.limits
        needs = MemoryNeeds(options, config, ops, 1, free, free)
        costs = needs.costs.up_to(limits.max_model_len)
        assert limits.max_model_len == (options.max_model_len or limits.max_model_len)
        assert limits.pages_for(limits.max_model_len) <= limits.first_pages <= limits.pages
        assert limits.states_at(limits.first_pages) >= (LEAST_STATES if costs.state else 0)
        copies = 2 if plan.staging and not limits.staging_pages else 1
        assert copies * needs.weights + needs.working + limits.pages * costs.page + limits.states * costs.state <= free
        assert plan.staging or options.staging is not True
        if limits.staging_pages:
            lent = limits.staging_pages * costs.page + limits.staging_states * costs.declared_state
            assert lent >= needs.weights + costs.slack
    assert num_plans > 20
