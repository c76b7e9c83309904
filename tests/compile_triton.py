"""Compiles every Triton kernel for a GPU that need not be here, just as a step at a real model's shapes calls it.

Usage: compile_triton.py CAPABILITY. Prints a line of JSON for each binary.
"""

import json
import sys

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from rollout.kernels.cuda import copying
from rollout.kernels.cuda.ops import TritonOps
from rollout.kernels.interface import Batch, Draw, Heads, HostBatch, Weight

SHAPES = {  # hidden, MLP, heads, vocabulary, QK norm
    "Qwen3-8B": (4096, 12288, Heads(32, 8, 128), 151936, True),
    "SmolLM2-135M": (576, 1536, Heads(9, 3, 64), 49152, False),
}


class AbsentGpu:
    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_only(kernel, grid):
    def launch(*arguments, **options):
        binary = kernel.run(*arguments, grid=grid, warmup=True, **options)
        binaries[binary.hash] = binary

    return launch


def step(hidden, mlp, heads, vocabulary, normed, deterministic):
    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype)

    def weight(*shape):
        return Weight(empty(*shape).flatten(), shape)

    ops, batch = (
        TritonOps(torch.device("cpu"), torch.bfloat16, deterministic),
        Batch.empty(torch.device("cpu"), 64, 8, 64),
    )
    batch.load(host := HostBatch(np.array([900, 900, 0, 1]), np.array([0, 1, 2, 2]), np.zeros((8, 64))))
    ops.plan(batch, heads, host)
    rows, x, logits = batch.rows, empty(4, hidden), empty(4, vocabulary, dtype=torch.float32)
    qkv, cache = empty(4, (heads.query + 2 * heads.kv) * heads.size), empty(1, ops.page_values(heads))
    ops.embed(batch, weight(vocabulary, hidden), 0, x)
    for update in (None, x):
        ops.add_rms_norm(rows, x, update, weight(hidden), 1e-6, x)
    if deterministic:
        ops.linear(rows, x, weight(qkv.shape[1], hidden), weight(qkv.shape[1]), qkv)
    norms = (weight(heads.size), weight(heads.size)) if normed else None
    ops.rotate_and_store(batch, heads, qkv, norms, 1e-6, empty(1, heads.size, dtype=torch.float32), cache)
    ops.attend(batch, heads, qkv, cache, 0, empty(4, heads.query * heads.size))
    ops.silu_gate(rows, empty(4, 2 * mlp), empty(4, mlp))
    ops.take_rows(rows, x, batch.output_sources, x)
    ops.linear(rows, x, weight(vocabulary, hidden), None, logits)
    draws, seen = empty(4, len(Draw), dtype=torch.float64), empty(4, vocabulary, dtype=torch.uint8)
    ops.sample(rows, logits, draws, seen, batch.drawn, empty(4, dtype=torch.float32))
    for source in (x, x.float()):
        copying.copy(source, x, 0, hidden, empty(3, dtype=torch.int64))


binaries = {}
if __name__ == "__main__":
    triton.runtime.driver.set_active(AbsentGpu())
    triton.runtime.JITFunction.__getitem__ = compile_only
    for shape in SHAPES.values():
        for deterministic in (False, True):
            step(*shape, deterministic)
    for binary in binaries.values():
        facts = {"name": binary.name, "shared": binary.metadata.shared, "tensor_cores": "mma" in binary.asm["ptx"]}
        print(json.dumps(facts | {"bytes": len(binary.asm["cubin"])}))
