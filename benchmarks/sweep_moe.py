"""Times tile settings for the experts' two products on a GPU, checks each, and prints the best for each load.

The load is the mean number of rows for each expert. The printed rows replace those of EXPERT_TILINGS in
rollout/kernels/cuda/matmul_tilings.py. The exit status is 1 if a setting gives a wrong result.
"""

import argparse
import functools
import json
import math
import multiprocessing
import os
import sys

if "--rehearse" in sys.argv:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported

import torch
from graph_timing import graph_seconds
from torch.nn import functional
from triton.runtime.errors import OutOfResources

from rollout.kernels.batch import RowCount
from rollout.kernels.cuda import matmul
from rollout.kernels.cuda.matmul_tilings import EXPERT_TILINGS, Tiling, expert_tiling
from rollout.kernels.reference import ReferenceOps
from rollout.kernels.specs import Weight

SHAPES = {  # one rank's experts, experts for each token, hidden size and expert width
    "30B-A3B": (128, 8, 2048, 768),
    "235B-A22B-tp8": (128, 8, 4096, 192),
    "DeepSeek-V3-tp8": (256, 8, 7168, 256),
    "Mixtral-8x7B-tp2": (8, 2, 4096, 7168),
}
REHEARSAL_SHAPE = (2, 1, 64, 32)
ALTERNATIVES = [
    Tiling(16, 128, 128, num_warps=4, num_stages=3),
    Tiling(64, 256, 64, num_warps=8, num_stages=4),
    Tiling(128, 256, 64, num_warps=8, num_stages=3),
    Tiling(32, 128, 128, num_warps=4, num_stages=3),
    Tiling(64, 128, 128, num_warps=4, num_stages=3),
    Tiling(128, 128, 64, num_warps=8, num_stages=5),
    Tiling(16, 64, 64, num_warps=4, num_stages=5),
    Tiling(64, 64, 64, num_warps=4, num_stages=4),
    Tiling(128, 256, 64, num_warps=8, num_stages=4, band=1),
    Tiling(128, 256, 64, num_warps=8, num_stages=4, band=32),
    Tiling(16, 64, 256, num_warps=4, num_stages=3),
    Tiling(256, 128, 64, num_warps=8, num_stages=4),
]
MIN_GROUPED_MM_LOAD = 48  # it needs a gathered input, so it is a candidate only for prefills
TOLERANCE = 0.02  # of the largest output


class Case:
    """One step's pairs, routed unevenly, with their buffers and the reference's float32 result."""

    def __init__(self, gate_up, down, top_k, load):
        num_experts, hidden_size, width = down.shape
        device = down.device
        self._stacks = (gate_up, down)
        self._gate_up = Weight(gate_up.view(-1), (num_experts * 2 * width, hidden_size))
        self._down = Weight(down.view(-1), (num_experts * hidden_size, width))
        num_tokens = load * num_experts // top_k
        num_pairs = num_tokens * top_k
        self._x = torch.randn(num_tokens, hidden_size, device=device).to(down.dtype)
        self._activated = self._x.new_empty(num_pairs, width)
        self._out = self._x.new_empty(num_pairs, hidden_size)

        popularity = torch.randn(num_experts, device=device) / 4
        topk_ids = (torch.randn(num_tokens, num_experts, device=device) + popularity).topk(top_k).indices.int()
        self._offsets = topk_ids.new_zeros(num_experts + 1)
        self._source_rows, sorted_rows = topk_ids.new_zeros(2, num_pairs)
        reference = ReferenceOps(device, down.dtype, torch.float32)
        reference.sort_by_expert(RowCount(device, num_tokens), topk_ids, self._offsets, self._source_rows, sorted_rows)
        pairs = RowCount(device, num_pairs)
        activated = self._activated.float()
        self._expected = self._out.float()
        reference.grouped_gate_up(pairs, self._x.float(), self._source_rows, self._gate_up, self._offsets, activated)
        reference.grouped_linear(pairs, activated, self._down, self._offsets, self._expected)

    def run_triton(self, tiling):
        multiply = functools.partial(matmul.multiply, tiling, len(self._out), offsets=self._offsets)
        multiply(self._x, self._gate_up, self._activated, source_rows=self._source_rows, gated=True)
        multiply(self._activated, self._down, self._out)
        return self._out

    def run_grouped_mm(self):
        gate_up, down = self._stacks
        ends = self._offsets[1:].clone()
        gate, up = functional.grouped_mm(self._x[self._source_rows], gate_up.mT, offs=ends).chunk(2, dim=1)
        return functional.grouped_mm(functional.silu(gate) * up, down.mT, offs=ends)

    def microseconds(self, run):
        """Returns the time that `run` takes, or infinity if its result is wrong."""
        self._activated.fill_(math.nan)
        self._out.fill_(math.nan)
        error = (run() - self._expected).abs().max()
        if not error <= TOLERANCE * self._expected.abs().max():
            return math.inf
        return 1e6 * graph_seconds(run, self._out.device, num_calls=2)


def random_experts(shape, device, dtype):
    num_experts, _, hidden_size, width = shape
    gate_up = torch.randn(num_experts, 2 * width, hidden_size, device=device, dtype=dtype).mul_(hidden_size**-0.5)
    down = torch.randn(num_experts, hidden_size, width, device=device, dtype=dtype).mul_(width**-0.5)
    return gate_up, down


def compile_tiling(shape, tiling):
    """Fills Triton's cache on disk. Compiling takes far longer than timing, so each core does some."""
    num_experts, top_k, hidden_size, width = shape
    small_shape = (num_experts, top_k, 256 + hidden_size % 256, 256 + width % 256)  # it needs the same binaries
    try:
        Case(*random_experts(small_shape, "cuda", torch.bfloat16), top_k, load=1).run_triton(tiling)
    except OutOfResources:
        return False
    return True


def sweep(cases, current, tilings):
    """Returns each load's times by tiling."""
    times = {load: {} for load in cases}
    for load, case in cases.items():
        for tiling in dict.fromkeys([current[load], *tilings]):
            if tiling == current[load] or min(load / 4, 128) <= tiling.rows <= max(64, 4 * load):
                times[load][tiling] = case.microseconds(functools.partial(case.run_triton, tiling))
    return times


def report(times, current, grouped_mm_times, is_rehearsal):
    best = {load: min(by_tiling, key=by_tiling.get) for load, by_tiling in times.items()}
    for load, by_tiling in times.items():
        print(f"\nLoad {load}, in microseconds" + (" of the interpreter, which mean nothing" if is_rehearsal else ""))
        rivals = {"torch's grouped_mm": grouped_mm_times[load]} if load in grouped_mm_times else {}
        for setting, microseconds in sorted((by_tiling | rivals).items(), key=lambda entry: entry[1]):
            figure = "WRONG" if microseconds == math.inf else f"{microseconds:.0f}"
            print(f"{figure:>10}  {setting}" + (" (in the table)" if setting == current[load] else ""))
    print("\nEXPERT_TILINGS = {", *(f"    {load}: {tiling}," for load, tiling in best.items()), "}", sep="\n")
    worst = max(times[load][current[load]] / times[load][best[load]] for load in times)
    print("ROW", json.dumps(["MoE tiles: the table's time over the best", f"{worst:.2f}", "1.10", worst <= 1.1]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="30B-A3B")
    parser.add_argument("--rehearse", action="store_true", help="run a tiny shape under Triton's interpreter")
    arguments = parser.parse_args()
    if arguments.rehearse:
        device, dtype, shared_bytes = "cpu", torch.float16, math.inf
        shape, loads, alternatives = REHEARSAL_SHAPE, list(EXPERT_TILINGS)[:3], ALTERNATIVES[:2]
    else:
        device, dtype = "cuda", torch.bfloat16
        shape, loads = SHAPES[arguments.shape], list(EXPERT_TILINGS)
        tilings = [*EXPERT_TILINGS.values(), *ALTERNATIVES]
        with multiprocessing.get_context("fork").Pool() as pool:  # before this process touches CUDA
            fits = pool.map(functools.partial(compile_tiling, shape), tilings, chunksize=1)
        alternatives = [tiling for tiling, fit in zip(tilings, fits, strict=True) if fit]
        shared_bytes = torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor

    torch.manual_seed(0)
    _, top_k, _, _ = shape
    gate_up, down = random_experts(shape, device, dtype)
    cases = {load: Case(gate_up, down, top_k, load) for load in loads}
    current = {load: expert_tiling(load, dtype, False, shared_bytes) for load in loads}
    times = sweep(cases, current, alternatives)
    grouped_mm_times = {
        load: case.microseconds(case.run_grouped_mm) for load, case in cases.items() if load >= MIN_GROUPED_MM_LOAD
    }
    report(times, current, grouped_mm_times, arguments.rehearse)
    sys.exit(any(math.inf in by_tiling.values() for by_tiling in times.values()))


if __name__ == "__main__":
    main()
