"""What ranks exchange on simulated GPUs: sums by symmetric memory or NCCL, shares of the logits, and masks."""

import json
import math
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from support import EOS, ROOT, VOCAB, byte_tokenizer, gaps, running, saved, tiny_model, true_distributions
from support.sampling_checks import assert_reports_truth

from rollout import Engine, SamplingParams
from rollout.kernels.backends import ops_for
from rollout.worker.distributions import DistributionReader

pytestmark = [pytest.mark.gpu_sim, pytest.mark.timeout(900)]

MULTIMEM = ["multimem_all_reduce_"]
TWO_SHOT = ["two_shot_all_reduce_"]
NCCL = []


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """What each of three ranks has printed: its results by scenario, and its log."""
    command = (sys.executable, ROOT / "tests/support/tp_rank.py")
    folder = tmp_path_factory.mktemp("stores")
    with ExitStack() as stack:
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        processes = [stack.enter_context(running(*command, rank, folder, **pipes)) for rank in range(3)]
        outputs = [process.communicate(timeout=300) for process in processes]
        assert [process.returncode for process in processes] == [0, 0, 0], outputs
    return [([json.loads(line) for line in out.splitlines()], log) for out, log in outputs]


def sums_of(ranks, fault, deterministic):
    """Returns the kernels of each sum of a scenario, once it has checked that all ranks agree and are right."""
    kernels = []
    for results, _ in ranks:
        (sums,) = (each["sums"] for each in results if (each["fault"], each["deterministic"]) == (fault, deterministic))
        for _, is_right, is_in_order in sums.values():
            assert is_right and (is_in_order or not deterministic)
        kernels.append({name: result[0] for name, result in sums.items()})
    assert kernels[0] == kernels[1] == kernels[2]
    return kernels[0]


def test_symmetric_memory_sums_what_fits_it_and_nccl_the_rest(ranks):
    assert sums_of(ranks, None, False) == {"small": MULTIMEM, "graph": MULTIMEM, "large": NCCL, "float16": NCCL}


def test_deterministic_sums_are_in_rank_order_at_every_size(ranks):
    assert sums_of(ranks, None, True) == {"small": TWO_SHOT, "graph": TWO_SHOT, "large": TWO_SHOT, "float16": NCCL}


@pytest.mark.parametrize(
    ("fault", "deterministic", "warning"),
    [
        ("no multicast", False, None),
        ("no switch", False, None),
        ("another host", False, None),
        ("no memory", False, "out of memory"),
        ("rendezvous", False, "cannot export"),
        ("wrong sum", False, "sums differ"),
        ("any order", True, "sums differ"),
    ],
)
def test_all_ranks_use_nccl_if_one_cannot_use_symmetric_memory(ranks, fault, deterministic, warning):
    assert all(kernels == NCCL for kernels in sums_of(ranks, fault, deterministic).values())
    _, log = ranks[1]
    assert warning in log if warning else "multicast" not in log


def test_padded_graphs_of_two_ranks_sample_a_mixed_batch_by_nccl_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_SYMM_MEM_DISABLE_MULTICAST", "1")
    model = tiny_model(num_hidden_layers=1)
    all_params = [
        SamplingParams(seed=0, max_tokens=2, top_k=3, top_logprobs=2, prompt_logprobs=True, ignore_eos=True),
        SamplingParams(seed=1, max_tokens=4, top_p=0.5, return_sampling_mask=True, ignore_eos=True),
        SamplingParams(seed=2, max_tokens=7, temperature=0, repetition_penalty=0.2, ignore_eos=True),
    ]
    with Engine(saved(model, tmp_path), tp_size=2, max_running=4, kv_cache_tokens=8192, timeout=600) as engine:
        samples = engine.generate([[5, 6, 7], [8], [9]], all_params)
    for sample, params in zip(samples, all_params, strict=True):
        assert_reports_truth(model, sample, params)


def test_two_ranks_draw_with_masks_that_come_between_the_layers_and_the_head(tmp_path):
    model = tiny_model(num_hidden_layers=1)
    folder = saved(byte_tokenizer("abcd"), saved(model, tmp_path))
    grammar = SamplingParams(n=2, seed=0, regex="[ab]d[ab]", frequency_penalty=1, logit_bias={1: 1})
    plain = SamplingParams(seed=1, max_tokens=5, ignore_eos=True, return_entropy=True)
    with Engine(folder, tp_size=2, max_running=4, kv_cache_tokens=8192, timeout=600) as engine:
        *constrained, other = engine.generate([[5], [9]], [grammar, plain])
    allowed = torch.zeros(4, VOCAB, dtype=torch.bool)
    allowed[[0, 0, 1, 2, 2, 3], [0, 1, 3, 0, 1, EOS]] = True
    assert all(gaps(model, sample, grammar, allowed).max() < 1e-3 for sample in constrained)
    entropy = torch.special.entr(true_distributions(model, other).exp()).sum(1)
    assert other.entropy == pytest.approx(entropy.tolist(), abs=1e-3)


def test_masks_are_queued_with_no_wait_and_long_ones_are_read_past_the_next_step():
    device = torch.device("cuda", 0)
    is_kept = torch.rand(3, 2000, generator=torch.Generator().manual_seed(0)) < torch.tensor([[0.9], [0.5], [0.01]])
    distributions = torch.where(is_kept, -1.0, -math.inf).to(device)
    reader = DistributionReader(ops_for("triton", device, torch.float32, 1, False), distributions, None)
    stream = torch.cuda.current_stream(device)

    waited_for = stream.finished
    pending = reader.masks(np.array([2, 0]))
    assert stream.finished == waited_for
    end_of_step = stream.record_event()
    distributions.zero_()  # the next step
    end_of_step.synchronize()
    assert pending.read() == {row: is_kept[row].nonzero().int().numpy().tobytes() for row in (2, 0)}
    assert stream.finished < stream.queued
