"""Counts what sampling moves and costs at Qwen3's vocabulary size. It needs no GPU.

    python benchmarks/sampler.py

The passes are the loads of the Triton kernel under the interpreter. The rest comes from the real `Sampler` on CPU
tensors. Its host time is that of planning a step and reading its results, and leaves out all that a GPU would do.
Probabilities fall with a token's rank as rank ** -exponent, so a lower exponent gives a larger nucleus.
"""

import os

os.environ["TRITON_INTERPRET"] = "1"

import time
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from triton.runtime.interpreter import InterpreterBuilder

from rollout import SamplingParams
from rollout.kernels.backends import ops_for
from rollout.kernels.batch import Batch, RowCount
from rollout.kernels.specs import Draw, SamplerTables
from rollout.models.sharding import Shard
from rollout.protocol.step import DRAW, NewSequence, StepPlan
from rollout.worker import sampler as sampler_module

VOCAB_SIZE = 151_936
CPU = torch.device("cpu")
SEARCHES = [(1.6, 50, 1), (1.6, 20, 0.95), (2.0, 0, 0.95), (1.6, 0, 0.95), (1.3, 0, 0.95), (1.0, 0, 0.95)]


def logits_row(exponent):
    order = torch.randperm(VOCAB_SIZE, generator=torch.Generator().manual_seed(0))
    return -exponent * torch.arange(1.0, VOCAB_SIZE + 1).log()[order]


def count_passes(exponent, top_k, top_p):
    """Returns how many times the kernel reads a row of logits."""
    settings = {Draw.TEMPERATURE: 1, Draw.TOP_K: top_k, Draw.TOP_P: top_p, Draw.PENALTY: 1, Draw.FORCED: -1}
    draws = torch.tensor([[settings.get(column, 0) for column in Draw]], dtype=torch.float64)
    tables = SamplerTables.zeros(1, VOCAB_SIZE, CPU)
    results = (torch.zeros(1, dtype=torch.int32), *torch.zeros(2, 1))
    ops = ops_for("triton", CPU, torch.float32, 1, False)
    load = InterpreterBuilder.create_masked_load
    with mock.patch.object(InterpreterBuilder, "create_masked_load", autospec=True, side_effect=load) as loads:
        ops.sample(RowCount(CPU, 1), logits_row(exponent)[None], draws, tables, *results)
    return sum(np.count_nonzero(call.args[2].data) for call in loads.call_args_list) // VOCAB_SIZE


class HostCopies(TorchFunctionMode):
    """Counts the bytes that `to_host` copies."""

    num_bytes = 0

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function is torch.Tensor.to and arguments[1] == "cpu":
            self.num_bytes += arguments[0].nbytes
        return function(*arguments, **keywords or {})


class CountingGroup:
    """Stands in for rank 0's `TPGroup`, and counts the bytes that it would receive."""

    def __init__(self, size):
        self.size = size
        self.received = 0

    def all_to_all(self, sent, received):
        self.received += received[1:].nbytes

    def all_gather(self, part):
        self.received += (self.size - 1) * part.nbytes
        return torch.stack([part] * self.size)


def new_sampler(ops, batch, tp_group):
    """Returns a sampler, and the buffer that its LM head would write."""
    shard = Shard(0, tp_group.size if tp_group else 1)
    model = SimpleNamespace(config=SimpleNamespace(vocab_size=VOCAB_SIZE), shard=shard)
    blocks = sampler_module.sampler_blocks(model, ops, len(batch.drawn))
    buffers = {name: torch.zeros(shape, dtype=dtype) for name, (shape, dtype) in blocks.items()}
    sampler = sampler_module.Sampler(model, ops, batch, buffers, tp_group)
    return sampler, sampler.logits


def run_step(num_rows, params, exponent=1.6, tp_group=None):
    """Samples one step. Returns its output, the bytes that it copies to the host, and its host time in ms."""
    batch = Batch.empty(CPU, num_rows, num_rows, 1)
    batch.output_rows.set(num_rows)
    sampler, logits = new_sampler(ops_for("auto", CPU, torch.float32, 1, False), batch, tp_group)
    logits[:] = logits_row(exponent)[: logits.shape[1]]
    slots = np.arange(num_rows, dtype=np.int32)
    forced = np.full(num_rows, DRAW, np.int32)
    first_step = StepPlan(
        new_sequences=[NewSequence(slot, params, slot, []) for slot in range(num_rows)], forced=forced
    )
    results = sampler.plan(first_step, slots, slots)
    sampler.load([], results)
    sampler.draw()
    with HostCopies() as copies:
        sampler.copy_out(results)
    output = results.read()

    times = []
    for _ in range(9):
        start = time.process_time()
        sampler.load([], sampler.plan(StepPlan(forced=forced), slots, slots))
        results.read()
        times.append(time.process_time() - start)
    return output, copies.num_bytes, 1e3 * np.median(times)


def main():
    torch.set_num_threads(1)
    print("Passes over a row of logits")
    for exponent, top_k, top_p in [(1.6, 0, 1), *SEARCHES]:
        logits = logits_row(exponent).topk(top_k or VOCAB_SIZE).values
        num_kept = min(len(logits), 1 + int((logits.double().softmax(0).cumsum(0) < top_p).sum()))
        print(f"  top_k={top_k} top_p={top_p}, {num_kept} tokens kept: {count_passes(exponent, top_k, top_p)}")

    print("A step's copies to the host, and its host time")
    _, copied, host_ms = run_step(1024, SamplingParams())
    print(f"  1,024 plain rows: {copied / 1e6:.2f} MB, {host_ms:.2f} ms")
    for exponent in (1.6, 1.3, 1.0):
        output, copied, host_ms = run_step(256, SamplingParams(top_p=0.95, return_sampling_mask=True), exponent)
        num_ids = len(output.masks[0]) // 4
        print(f"  256 masks of {num_ids} ids: {copied / 1e6:.2f} MB, {host_ms:.2f} ms")
    print(f"  A mask too long to list takes {VOCAB_SIZE / 8e3:.0f} kB more, when the step is read")

    print("What a rank receives from the others to sample 256 rows")
    for size in (2, 8):
        tp_group = CountingGroup(size)
        run_step(256, SamplingParams(), tp_group=tp_group)
        print(f"  tp_size={size}: {tp_group.received / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
