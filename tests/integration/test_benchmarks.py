"""The benchmarks that need no GPU: the counts of the H100 model, and the scripts that run on the null device."""

import json
import re
import sys

import pytest
from support import ROOT, output_of

from rollout.bench import roofline
from rollout.bench.workloads import Turn

BENCHMARKS = ROOT / "benchmarks"


@pytest.fixture
def h100_model(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    import h100_model

    return h100_model


def test_qwen3_8b_at_default_options_holds_16_by_16_samples_of_1k_in_and_1k_out(h100_model):
    result = h100_model.simulate("8B", h100_model.WORKLOADS["1k/1k"]())
    assert result.kv_tokens >= 380_000
    assert result.preemptions == 0
    assert result.generated_tokens == 256 * 1024
    assert 16 * 1024 <= result.prefill_rows <= 16 * 1024 + 256  # each prompt once, and a last row for each sibling


def test_attention_reads_little_more_than_the_unique_kv_of_multi_turn_episodes(h100_model):
    result = h100_model.simulate("8B", h100_model.WORKLOADS["multi-turn"](num_tasks=4, num_turns=3, shrink=2))
    assert 1 <= result.kv_read / result.unique_kv <= 1.2


def test_self_drafts_read_less_kv_in_the_model_and_poor_ones_are_given_up(h100_model):
    episodes = h100_model.gpu_workloads.groups(16, 1, 12000, 600)
    plain, good, poor = (h100_model.simulate("8B", episodes, acceptance=chance) for chance in (0, 0.95, 0.1))
    assert plain.generated_tokens == good.generated_tokens == poor.generated_tokens
    assert good.kv_read < plain.kv_read / 2.5
    assert poor.seconds.total() < 1.03 * plain.seconds.total()


def test_the_model_counts_preemptions_and_takes_measured_constants(h100_model, tmp_path):
    episodes = h100_model.gpu_workloads.groups(4, 1, 64, 200)  # nothing is shared
    options = {"kv_cache_tokens": 640, "max_model_len": 320, "staging": False}
    assumed = h100_model.simulate("0.6B", episodes, **options)
    assert assumed.preemptions > 0 and assumed.prefill_rows > 4 * 64
    assert assumed.kv_read == assumed.unique_kv

    file = tmp_path / "constants.json"
    file.write_text(json.dumps({"matmul_bytes_per_second": h100_model.Constants().matmul_bytes_per_second / 2}))
    measured = h100_model.simulate("0.6B", episodes, h100_model.Constants.load(file), **options)
    assert measured.seconds["head"] == pytest.approx(2 * assumed.seconds["head"], rel=0.05)


def test_the_roofline_reads_a_shared_prefix_once_for_as_long_as_an_episode_needs_it():
    system = [1] * 10
    short = [Turn([*system, 2, 2], 2)]
    two_turns = [Turn([*system, 3], 3), Turn([4] * 5, 2)]
    load = roofline._Load([short, two_turns])
    assert load.prefill_tokens == 10 + 2 + 1 + (1 + 5)  # a later turn also computes the last token of the answer
    assert load.rows.tolist() == [2, 1, 1]
    assert load.cached_tokens.tolist() == [10 + 3 + 2, 13, 20]
    windowed = roofline._Load([short, two_turns], window=12)
    assert windowed.keys.tolist() == [12 + 12, 12, 12]
    assert windowed.cached_tokens.tolist() == [12 + 3, 12, 12]


@pytest.mark.parametrize(
    "script",
    ["host_sync.py", *(pytest.param(name, marks=pytest.mark.slow) for name in ("host_step.py", "host_front.py"))],
)
def test_a_host_benchmark_runs_on_the_null_device(script):
    table = output_of(sys.executable, BENCHMARKS / script, "--quick")
    costs = [float(cost) for cost in re.findall(r"\| ([\d.e+-]*\d) \|$", table, re.MULTILINE)]
    assert costs and max(costs) > 0
