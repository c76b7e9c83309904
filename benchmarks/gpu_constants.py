"""Measures on a GPU the speeds that h100_clock.py assumes, at the shapes of Qwen3-8B and Qwen3-30B-A3B.

It saves them for `h100_model.py --constants`, and prints each beside the assumed one.
"""

import argparse
import json
import os
import sys
from pathlib import Path

if "--rehearse" in sys.argv:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

import numpy as np
import torch
from graph_timing import graph_seconds
from h100_clock import Constants

from rollout.kernels.batch import PAGE_TOKENS, Batch, HostBatch, RowCount
from rollout.kernels.cuda.attention_plan import MIN_SPLIT_LENGTH
from rollout.kernels.cuda.ops import TritonOps
from rollout.kernels.specs import AttentionSpec, Draw, Norm, SamplerTables, Weight

_TOLERANCE = 0.25  # of the model


class Probes:
    """Each public method measures the constant of its name. A rehearsal shrinks every size."""

    def __init__(self, rehearse):
        self._device = torch.device("cpu") if rehearse else torch.device("cuda", 0)
        self._dtype = torch.float16 if rehearse else torch.bfloat16  # the interpreter cannot multiply bfloat16
        self._rehearse = rehearse
        self._spec = AttentionSpec(4, 1, 16) if rehearse else AttentionSpec(32, 8, 128)

    def _size(self, real, toy):
        return toy if self._rehearse else real

    def _random(self, *shape):
        return torch.randn(shape, dtype=self._dtype, device=self._device)

    def _ops(self):
        return TritonOps(self._device, self._dtype, deterministic=False)

    def _seconds(self, job):
        return graph_seconds(job, self._device)

    def memory_bytes_per_second(self):
        values = torch.ones(self._size(1 << 28, 1024), device=self._device)
        return values.nbytes / self._seconds(values.sum)

    def l2_bytes_per_second(self):
        """Sums the same 16 MiB many times in one kernel."""
        values = torch.ones(self._size(1024, 8), self._size(4096, 8), device=self._device).expand(32, -1, -1)
        return values.nbytes / self._seconds(lambda: values.sum(dim=2))

    def launch_seconds(self):
        ops = self._ops()
        width = self._size(4096, 16)
        residual, update, out = self._random(3, 1, width)
        weight = Weight(self._random(width), (width,))
        one_row = RowCount(self._device, 1)
        num_launches = self._size(50, 1)  # so that starting the graph does not count

        def launch_many():
            for _ in range(num_launches):
                ops.rms_norm(one_row, residual, Norm(weight, 1e-6), out, update)

        return self._seconds(launch_many) / num_launches

    def _matmul(self, num_rows):
        """Returns the weight of an MLP's first product, which is larger than L2, and the time of that product."""
        weight = self._random(self._size(24576, 16), self._size(4096, 16))
        x = self._random(num_rows, weight.shape[1])
        out = self._random(num_rows, len(weight))
        return weight, self._seconds(lambda: torch.mm(x, weight.T, out=out))

    def matmul_bytes_per_second(self):
        weight, seconds = self._matmul(16)
        return weight.nbytes / seconds

    def matmul_flops(self):
        num_rows = self._size(8192, 16)
        weight, seconds = self._matmul(num_rows)
        return 2 * num_rows * weight.numel() / seconds

    def _attention_seconds(self, num_sequences, length, rows_each):
        """Times one layer for the last rows of sequences that share nothing."""
        spec = self._spec
        ops = self._ops()
        pages_each = -(-length // PAGE_TOKENS)
        page_table = np.arange(num_sequences * pages_each, dtype=np.int32).reshape(num_sequences, pages_each)
        positions = np.tile(np.arange(length - rows_each, length, dtype=np.int32), num_sequences)
        host = HostBatch(positions, np.arange(num_sequences, dtype=np.int32).repeat(rows_each), page_table)
        batch = Batch.empty(self._device, len(positions), num_sequences, pages_each)
        batch.page_table.copy_(torch.from_numpy(page_table))
        batch.load(host)
        ops.plan(batch, [spec], host)
        qkv = self._random(len(positions), spec.qkv_width)
        kv_cache = self._random(page_table.size, ops.page_values(spec))
        out = self._random(len(positions), spec.output_width)
        return self._seconds(lambda: ops.attend(batch, spec, qkv, kv_cache, out))

    def attention_bytes_per_second(self):
        num_sequences = self._size(256, 2)
        length = self._size(1536, 32)
        num_bytes = num_sequences * length * self._spec.kv_width * self._dtype.itemsize
        return num_bytes / self._attention_seconds(num_sequences, length, rows_each=1)

    def attention_flops(self):
        length = self._size(8192, 32)
        flops = 4 * self._spec.output_width * length**2 / 2
        return flops / self._attention_seconds(1, length, rows_each=length)

    def attention_seconds_per_position(self):
        """Compares the longest context that is not split with a quarter of it."""
        lengths = (MIN_SPLIT_LENGTH, MIN_SPLIT_LENGTH // 4)
        longer, shorter = (self._attention_seconds(1, length, rows_each=1) for length in lengths)
        return max(0.0, longer - shorter) / (lengths[0] - lengths[1])

    def expert_flops(self):
        """Times both products of a prefill step, with the same number of rows for each expert."""
        ops = self._ops()
        num_experts, top_k, hidden_size, width = self._size((128, 8, 2048, 768), (2, 1, 32, 32))
        num_tokens = self._size(8192, 16)
        num_pairs = RowCount(self._device, num_tokens * top_k)
        offsets = torch.arange(num_experts + 1, dtype=torch.int32, device=self._device) * (
            int(num_pairs) // num_experts
        )
        source_rows = torch.randint(num_tokens, (int(num_pairs),), dtype=torch.int32, device=self._device)
        shapes = [(num_experts * 2 * width, hidden_size), (num_experts * hidden_size, width)]
        gate_up, down = (Weight(self._random(*shape).flatten() / 32, shape) for shape in shapes)
        x = self._random(num_tokens, hidden_size)
        activated = self._random(int(num_pairs), width)
        out = self._random(int(num_pairs), hidden_size)

        def run_experts():
            ops.grouped_gate_up(num_pairs, x, source_rows, gate_up, offsets, activated)
            ops.grouped_linear(num_pairs, activated, down, offsets, out)

        return 2 * int(num_pairs) * 3 * width * hidden_size / self._seconds(run_experts)

    def sampler_bytes_per_second(self):
        ops = self._ops()
        num_rows = self._size(256, 2)
        logits = self._random(num_rows, self._size(151936, 64)).float()
        settings = {Draw.TEMPERATURE: 1, Draw.TOP_P: 1, Draw.PENALTY: 1, Draw.FORCED: -1}
        draws = torch.tensor([[settings.get(column, 0) for column in Draw]] * num_rows, dtype=torch.float64)
        draws = draws.to(self._device)
        tables = SamplerTables.zeros(*logits.shape, self._device)
        tokens = torch.zeros(num_rows, dtype=torch.int32, device=self._device)
        results = torch.zeros(2, num_rows, device=self._device)
        rows = RowCount(self._device, num_rows)
        return logits.nbytes / self._seconds(lambda: ops.sample(rows, logits, draws, tables, tokens, *results))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="where to save the constants, as JSON")
    parser.add_argument("--rehearse", action="store_true", help="run at toy sizes, with interpreted kernels")
    arguments = parser.parse_args()
    if not arguments.rehearse and not torch.cuda.is_available():
        sys.exit("torch sees no GPU. To check this script on CPU, pass --rehearse")
    probes = Probes(arguments.rehearse)
    measured = {}
    for name, assumed in vars(Constants()).items():
        if hasattr(probes, name):
            measured[name] = getattr(probes, name)()
            arguments.file.write_text(json.dumps(measured, indent=1))
            is_close = abs(measured[name] / assumed - 1) <= _TOLERANCE
            print("ROW", json.dumps([name, f"{measured[name]:.3g}", f"{assumed:.3g}, assumed", is_close]), flush=True)


if __name__ == "__main__":
    main()
