"""Checks and times one Gated DeltaNet layer at a real shape. On a GPU it also times each kernel with other tiles.

The best tiles go into `Tiles`, in rollout/kernels/cuda/delta_net.py.
"""

import argparse
import contextlib
import time
import timeit
from unittest import mock

import torch
from graph_timing import graph_seconds

from rollout.kernels.backends import ops_for
from rollout.kernels.batch import Batch
from rollout.kernels.delta_net import DeltaNetSpec, DeltaNetWeights
from rollout.kernels.self_check import host_batch_of_runs
from rollout.kernels.specs import Weight

SPECS = {"0.8B": DeltaNetSpec(16, 16, 128, 128, 4), "35B-A3B": DeltaNetSpec(16, 32, 128, 128, 4)}
DECODES = ("1x1", "32x1", "256x1")  # runs x rows
PREFILLS = ("1x256", "8x1024", "1x8192")
CPU_STEPS = ("1x1", "64x1", "2x256")
VARIANTS = {  # each launch, the steps that it matters to, and the tiles to try
    "_run_recurrent": (
        (*DECODES, "32x16"),
        [
            {"recurrent_values": values, "recurrent_warps": warps}
            for values, warps in ((16, 4), (8, 1), (16, 2), (64, 8))
        ],
    ),
    "_convolve": (
        DECODES + PREFILLS,
        [{"conv_rows": rows, "conv_warps": warps} for rows, warps in ((4, 1), (4, 4), (8, 4))],
    ),
    "_normalize": (("32x1", "8x1024"), []),
    "_prepare_chunks": (PREFILLS, [{"prepare_warps": 1}, {"prepare_warps": 4}]),
    "_run_chunked": (
        PREFILLS,
        [{"chunked_values": 32, "chunked_warps": 2}, {"chunked_values": 128, "chunked_warps": 8}],
    ),
}


class Layer:
    """One layer's op, on seeded inputs that are the same for every backend."""

    def __init__(self, ops, spec, max_tokens, max_running):
        generator = torch.Generator(ops.device).manual_seed(0)

        def random(*shape):
            return torch.randn(shape, generator=generator, device=ops.device)

        def rows(width):
            padded = torch.zeros(max_tokens, ops.row_stride(width), dtype=ops.activation_dtype, device=ops.device)
            return padded[:, :width].copy_(random(max_tokens, width).bfloat16())

        heads = spec.num_value_heads
        small = (random(spec.conv_dim * spec.conv_kernel_size) / 2, random(heads), random(heads) - 4)
        weights = DeltaNetWeights(*(Weight(values, values.shape) for values in (*small, random(spec.value_head_dim))))
        states = [random(max_running, *shape) for shape in (spec.conv_state_shape, spec.recurrent_state_shape)]
        self.ops = ops
        self.batch = Batch.empty(ops.device, max_tokens, max_running, 1)
        self.out = rows(spec.value_dim)
        inputs = (self.batch, spec, rows(spec.projected_width), weights, 1e-6)
        self._operands = (*inputs, *states, rows(spec.workspace_width), self.out)

    def load(self, runs):
        host = host_batch_of_runs(runs)
        self.batch.load(host)
        self.ops.plan(self.batch, [], host)

    def run(self):
        self.ops.gated_delta_net(*self._operands)

    def outputs(self):
        """Returns the outputs of a prefill that stores a state on its way, and of steps from both its states."""
        results = []
        for runs in ([(-1, [-1] * 150 + [0] + [-1] * 148 + [1])], [(0, [0, 2, 3]), (1, [1])], [(2, [2]), (3, [3])]):
            self.load(runs)
            self.run()
            results.append(self.out[: self.batch.rows].float().clone())
        return torch.cat(results)

    def microseconds(self, step):
        num_runs, num_rows = map(int, step.split("x"))
        self.load([(run, [-1] * (num_rows - 1) + [run]) for run in range(num_runs)])
        if self.ops.is_cuda:
            return graph_seconds(self.run, self.ops.device, num_calls=5) * 1e6
        program = self.ops.record(self.run, self.batch, [])
        return min(timeit.repeat(program, timer=time.process_time, repeat=10, number=1)) * 1e6

    def timings(self, steps):
        return "  ".join(f"{step} {self.microseconds(step):.1f}" for step in steps)


def error_of(layer, expected):
    return f"error {((layer.outputs() - expected).norm(dim=1) / expected.norm(dim=1)).max():.1e}"


def sweep_tiles(layer, expected):
    kernels = layer.ops._delta_net
    defaults = kernels.tiles
    for launch, (steps, variants) in VARIANTS.items():
        for changes in [{}, *variants]:
            kernels.tiles = defaults._replace(**changes)
            error = error_of(layer, expected)
            with contextlib.ExitStack() as stack:
                for other in VARIANTS.keys() - {launch}:
                    stack.enter_context(mock.patch.object(kernels, other))
                print(launch, changes, error, layer.timings(steps), flush=True)
    kernels.tiles = defaults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SPECS, default="35B-A3B")
    parser.add_argument("--deterministic", action="store_true")
    arguments = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda:0" if on_gpu else "cpu")
    sizes = (8192, 256) if on_gpu else (512, 64)
    layer, reference = (
        Layer(ops_for(kernels, device, torch.bfloat16, 1, arguments.deterministic), SPECS[arguments.shape], *sizes)
        for kernels in ("auto", "reference")
    )
    expected = reference.outputs()
    timings = layer.timings(DECODES + PREFILLS if on_gpu else CPU_STEPS)
    print("Microseconds a layer:", timings, error_of(layer, expected), flush=True)
    if on_gpu and not arguments.deterministic:
        sweep_tiles(layer, expected)


if __name__ == "__main__":
    main()
