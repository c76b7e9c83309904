"""Times settings of the Triton attention kernel on a GPU, checks each against the reference, and prints the best.

The settings in use are in rollout/kernels/cuda/attention_tiles.py. A setting is scored by the geometric mean of its
times on the cases that its launch serves.
"""

import argparse
import json
import math
import multiprocessing
import os
import random
import statistics
import sys

if "--rehearse" in sys.argv:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported

import numpy as np
import torch
from graph_timing import graph_seconds
from triton.runtime.errors import OutOfResources

from rollout.kernels.batch import PAGE_TOKENS, Batch, HostBatch
from rollout.kernels.cuda.attention import TritonAttention
from rollout.kernels.cuda.attention_tiles import WORKSPACE_BYTES, Tile, tiles_for
from rollout.kernels.reference import ReferenceOps
from rollout.kernels.specs import AttentionSpec

SPECS = {
    "8B": AttentionSpec(32, 8, 128),
    "30B-A3B": AttentionSpec(32, 4, 128),
    "72B-TP8": AttentionSpec(8, 1, 128),
    "gpt-oss": AttentionSpec(64, 8, 64),
    "Qwen3.5": AttentionSpec(16, 4, 256),
    "Gemma-4": AttentionSpec(32, 4, 512),
    "MLA": AttentionSpec(16, 1, 576, kv_lora_rank=512, softmax_scale=0.1),
}
_rng = random.Random(0)
_EPISODES = [(10240 + _rng.randrange(2500), 1, 10240 if index % 8 else 2048) for index in range(64)]
CASES = {  # for each sequence: its length, its rows in the step, and the positions that it shares with the one before
    "1k/1k": [(1536, 1, 1023 if index % 16 else 0) for index in range(256)],
    "2k/256": [(2176, 1, 2047 if index % 16 else 0) for index in range(256)],
    "episodes": _EPISODES,
    "long": [(3000 + _rng.randrange(3000), 1, 511 if index % 16 else 0) for index in range(32)],
    "tail": [(16500, 1, 0)] * 2,
    "new turn": [*_EPISODES, (11500, 300, 10240)],
    "prefill": [(2048, 2048, 0)] * 4,
    "long prefill": [(12288, 4096, 0)],
}
TOY_CASES = dict.fromkeys(CASES, ((70, 1, 0), (70, 1, 64), (70, 9, 64))) | {"tail": [(520, 1, 0)]}
CASES_OF = {
    "wide": ["1k/1k", "2k/256", "episodes", "new turn", "prefill", "long prefill"],
    "narrow": ["1k/1k", "2k/256", "episodes", "long", "tail"],
    "deterministic": list(CASES),
}
CANDIDATES = {  # the fields of a Tile, but for the last
    "wide": [(64, 64, 4, 5), (128, 64, 8, 5), (128, 128, 8, 3), (64, 128, 4, 3), (64, 32, 4, 5), (64, 32, 8, 5)],
    "narrow": [(16, 64, 4, 5), (16, 32, 4, 5), (16, 32, 2, 5), (16, 64, 2, 3), (16, 128, 4, 3), (16, 32, 8, 5)],
    "deterministic": [(64, 64, 4, 5), (64, 32, 4, 7), (32, 64, 4, 5), (32, 32, 4, 5)],
}
PROGRAMS_PER_SM = (1, 2, 3, 4, 6)  # these change only the plan, so they cost no compilation
MAX_GRAPH_ROWS = 1024
NUM_LAYERS = 4  # each has its own cache, so that none finds its pages in L2
CHECKED_ROWS = 4
TOLERANCE = 3e-2  # of the largest value


class Case:
    """One step on random keys and values, and the reference's output for a few of its rows."""

    def __init__(self, spec, sequences, device, dtype):
        lengths, num_rows, _ = np.array(sequences).T
        num_pages = -(-lengths.max() // PAGE_TOKENS)
        table = np.arange(len(sequences) * num_pages).reshape(len(sequences), -1)
        for slot, (_, _, common) in enumerate(sequences):
            table[slot, : common // PAGE_TOKENS] = table[slot - 1, : common // PAGE_TOKENS]
        used, table = np.unique(table, return_inverse=True)
        table = np.random.default_rng(0).permutation(len(used))[table]
        positions = np.concatenate([np.arange(length - rows, length) for length, rows, _ in sequences])
        slots = np.repeat(np.arange(len(sequences)), num_rows)
        self.spec = spec
        self.host = HostBatch(*(values.astype(np.int32) for values in (positions, slots, table)))
        self.graph_rows = len(slots) if len(slots) <= MAX_GRAPH_ROWS else None
        self.batch = Batch.empty(device, len(slots), max(len(table), self.graph_rows or 0), num_pages)
        self.batch.page_table[: len(table)] = torch.from_numpy(table)
        num_layers = NUM_LAYERS if device.type == "cuda" else 1
        self.caches = torch.randn(num_layers, len(used), PAGE_TOKENS * spec.kv_width, device=device, dtype=dtype)
        self.qkv = torch.randn(len(slots), spec.qkv_width, device=device, dtype=dtype)
        self.out = torch.empty(len(slots), spec.output_width, device=device, dtype=dtype)

        self.checked = np.unique(np.linspace(0, len(slots) - 1, CHECKED_ROWS).astype(int))
        self.expected = torch.empty_like(self.out[self.checked])
        self.batch.load(HostBatch(self.host.positions[self.checked], self.host.slots[self.checked], table))
        reference = ReferenceOps(device, dtype, dtype)
        reference.attend(self.batch, spec, self.qkv[self.checked], self.caches[-1], self.expected)
        self.batch.load(self.host)

    def triton(self, tiles):
        """Returns a backend with these settings."""
        device = self.out.device
        num_sms = torch.cuda.get_device_properties(device).multi_processor_count if self.out.is_cuda else 2
        workspace = torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        return TritonAttention(self.batch, self.spec, tiles, num_sms, workspace)

    def microseconds(self, backend):
        """Returns the time of one layer's attention, or infinity if its output is wrong."""

        def run_layers():
            for cache in self.caches:
                backend.run(self.spec, self.qkv, cache, self.out)

        backend.plan(self.host, self.graph_rows)
        self.out.fill_(math.nan)
        seconds = graph_seconds(run_layers, self.out.device, num_calls=2) / len(self.caches)
        errors = (self.out[self.checked] - self.expected).abs().amax(1)
        is_right = (errors <= TOLERANCE * self.expected.abs().amax(1)).all() and self.out.isfinite().all()
        return seconds * 1e6 if is_right else math.inf


def tiles_with(spec, launch, tile=None):
    """Returns the settings in use, with `tile` in one launch."""
    generation = torch.cuda.get_device_capability()[0] if torch.cuda.is_available() else 9
    tiles = tiles_for(spec, torch.bfloat16, launch == "deterministic", generation)
    if tile is None:
        return tiles
    return tiles._replace(wide=tile, narrow=tile) if tiles.deterministic else tiles._replace(**{launch: tile})


def compile_tiles(spec, launch, tile):
    """Fills Triton's cache on disk. Compiling takes far longer than timing, so each core does some."""
    case = Case(spec, [(1536, 1, 1023 if index else 0) for index in range(16)], torch.device("cuda"), torch.bfloat16)
    try:
        case.microseconds(case.triton(tiles_with(spec, launch, tile)))
    except OutOfResources:
        return False
    return True


class Sweep:
    """Scores settings for one layer's heads, and remembers the scores."""

    def __init__(self, spec, rehearse):
        device = torch.device("cpu" if rehearse else "cuda")
        dtype = torch.float16 if rehearse else torch.bfloat16
        self.spec = spec
        self.cases = {
            name: Case(spec, sequences, device, dtype) for name, sequences in (TOY_CASES if rehearse else CASES).items()
        }
        self.scores = {launch: {} for launch in CASES_OF}

    def default(self, launch):
        tiles = tiles_with(self.spec, launch)
        return tiles.narrow if launch == "narrow" else tiles.wide

    def score(self, launch, tile):
        """Times a tile in one launch, with the other launch as it is by default."""
        if tile in self.scores[launch]:
            return
        tiles = tiles_with(self.spec, launch, tile)
        times = {name: self.cases[name].microseconds(self.cases[name].triton(tiles)) for name in CASES_OF[launch]}
        figures = (f"{name} {'WRONG' if micros == math.inf else round(micros)}" for name, micros in times.items())
        print(f"{launch:13} {tuple(tile)!s:22} {', '.join(figures)}", flush=True)
        self.scores[launch][tile] = statistics.geometric_mean(times.values())

    def best(self, launch):
        return min(self.scores[launch], key=self.scores[launch].get)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heads", choices=SPECS, default="8B", help="whose attention heads to time")
    parser.add_argument("--rehearse", action="store_true", help="run on CPU at toy sizes, which says nothing of speed")
    arguments = parser.parse_args()
    spec = AttentionSpec(2, 1, 16) if arguments.rehearse else SPECS[arguments.heads]
    candidates = []
    if not arguments.rehearse:
        jobs = [(spec, launch, Tile(*fields, 1)) for launch in CANDIDATES for fields in CANDIDATES[launch]]
        with multiprocessing.get_context("fork").Pool() as pool:  # before this process touches CUDA
            fits = pool.starmap(compile_tiles, jobs, chunksize=1)
        candidates = [job[1:] for job, fit in zip(jobs, fits, strict=True) if fit]
    sweep = Sweep(spec, arguments.rehearse)

    print(f"{'launch':13} ({', '.join(Tile._fields)}), then microseconds")
    for launch in CASES_OF:
        sweep.score(launch, sweep.default(launch))
    for launch, tile in candidates:
        for programs_per_sm in PROGRAMS_PER_SM:
            sweep.score(launch, tile._replace(programs_per_sm=programs_per_sm))

    for launch, scores in sweep.scores.items():
        best = sweep.best(launch)
        gain = scores[sweep.default(launch)] / scores[best]
        figure = f"{gain:.2f}x the default's speed with {best}"
        print("ROW", json.dumps([f"{arguments.heads} attention tiles, {launch}", figure, "within 5%", gain <= 1.05]))
    sys.exit(any(math.inf in scores.values() for scores in sweep.scores.values()))


if __name__ == "__main__":
    main()
