"""Compiles the Triton kernels for a GPU that need not be here, as the product launches them for real models.

Each model records its CUDA graphs, runs a few steps and runs the check at start. Every launch is compiled instead of
run, so a new kernel needs no entry here. Prints a line for each binary, and fails if one has a fault.
"""

import argparse
import contextlib
import functools
import importlib
import json
import math
import pkgutil
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig
from triton.backends.compiler import GPUTarget

from rollout.kernels import cuda, self_check
from rollout.kernels.batch import PAGE_TOKENS, Batch
from rollout.kernels.cuda.ops import TritonOps
from rollout.kernels.specs import Weight
from rollout.models.base import ForwardContext
from rollout.models.decoder import model_of
from rollout.models.registry import read_config
from rollout.models.sharding import shard_of
from rollout.weights.lora import AdapterCopy
from rollout.worker.lora_tables import LoraTables

QWEN3_8B = {"intermediate_size": 12288, "num_key_value_heads": 8}
QWEN2_7B = {"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28, "num_key_value_heads": 4}
SMOL = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
GEMMA4 = {"final_logit_softcapping": 30.0, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA4_E4B = GEMMA4 | {"hidden_size": 2560, "intermediate_size": 10240, "num_key_value_heads": 2}
GEMMA4_E4B |= {"layer_types": 2 * GEMMA4["layer_types"], "num_kv_shared_layers": 2}
GEMMA4_31B = GEMMA4 | {"hidden_size": 5376, "intermediate_size": 21504, "hidden_size_per_layer_input": 0}
GEMMA4_31B |= {"num_attention_heads": 32, "num_key_value_heads": 16, "num_global_key_value_heads": 4}
GEMMA4_31B |= {"attention_k_eq_v": True}
MODELS = {  # the family, its departures from transformers' defaults, and the ranks
    "qwen3-8b": ("qwen3", QWEN3_8B, 1),
    "qwen3-30b-a3b": ("qwen3_moe", {"head_dim": 128, "norm_topk_prob": True}, 1),
    "deepseek-v3": ("deepseek_v3", {"first_k_dense_replace": 0}, 8),
    "qwen2.5-7b": ("qwen2", QWEN2_7B, 1),
    "smollm2-135m": ("llama", SMOL | {"vocab_size": 49152}, 1),
    "qwen1.5-moe": ("qwen2_moe", {}, 2),
    "qwen3.5-9b": ("qwen3_5_text", {"layer_types": ["linear_attention", "full_attention"]}, 1),
    "phi3": ("phi3", {"partial_rotary_factor": 0.75}, 1),
    "gemma-4-e4b": ("gemma4_text", GEMMA4_E4B, 1),
    "gemma-4-31b": ("gemma4_text", GEMMA4_31B, 1),
    "gemma-2": ("gemma2", {}, 1),
    "glm4": ("glm4_moe", {"head_dim": 128, "use_qk_norm": True, "first_k_dense_replace": 2}, 1),
    "gpt-oss-120b": ("gpt_oss", {}, 1),
}
ONLY_FOR_H100 = ("gemma-4-31b", "gemma-2", "glm4")  # to save time: their tiles are those of other models
OTHER_OPTIONS = [  # what is compiled beside each model's defaults
    ("qwen3-8b", {"deterministic": True}),
    ("qwen3-30b-a3b", {"deterministic": True}),
    ("smollm2-135m", {"deterministic": True}),
    ("qwen3.5-9b", {"deterministic": True}),
    ("gemma-4-e4b", {"deterministic": True}),
    ("qwen3-8b", {"lora_rank": 16}),
    ("qwen3-30b-a3b", {"lora_rank": 16}),
    ("qwen3-8b", {"dtype": torch.float32}),
    ("smollm2-135m", {"dtype": torch.float32}),
    ("deepseek-v3", {"dtype": torch.float32}),
    ("qwen3.5-9b", {"dtype": torch.float32}),
    ("gemma-4-e4b", {"dtype": torch.float32}),
]
GPUS = {  # an H100, and an A100 with the least shared memory that a card of its generation has
    90: SimpleNamespace(major=9, minor=0, multi_processor_count=132, shared_memory_per_multiprocessor=228 * 1024),
    80: SimpleNamespace(major=8, minor=0, multi_processor_count=108, shared_memory_per_multiprocessor=100 * 1024),
}
CPU = torch.device("cpu")
MAX_RUNNING = 1024
STEP_TOKENS = 8192
MAX_PAGES = 32768 // PAGE_TOKENS
WGMMA_ROWS = 64
PRODUCT = re.compile(r"(warp_group_dot|tt\.dot) .*-> tensor<(?:\d+x)?(\d+)x\d+x\w+, (#\w+)>")
LOOP = re.compile(r"^( +)(?:\S+ = )?scf\.(?:for|while) .*\n((?:\1(?: |\^|\} do).*\n)*)", re.MULTILINE)

binaries = {}  # by hash, all that has been compiled
launches = []  # the name of each launch so far, with the hash of its binary if it has one


def host_batch(*sequences):
    """Makes a step from (first position, number of rows) pairs. Sixteen sequences at a time share 1,024 tokens."""
    positions = np.concatenate([np.arange(first, first + length) for first, length in sequences])
    slots = np.repeat(np.arange(len(sequences)), [length for _, length in sequences])
    page_table = np.arange(MAX_RUNNING * MAX_PAGES, dtype=np.int32).reshape(MAX_RUNNING, MAX_PAGES)
    page_table[:, : 1024 // PAGE_TOKENS] = page_table[np.arange(MAX_RUNNING) // 16 * 16, : 1024 // PAGE_TOKENS]
    runs = self_check.host_batch_of_runs([(0, [-1] * (length - 1) + [0]) for _, length in sequences])
    return runs._replace(positions=positions.astype(np.int32), slots=slots.astype(np.int32), page_table=page_table)


STEPS = {
    "decode": host_batch(*[(1500, 1)] * 256),
    "long decode": host_batch((32000, 1)),
    "short prefill": host_batch((32000, 100)),
    "mixed": host_batch(*[(1500, 1)] * 1000, (0, 2000)),
    "prefill": host_batch((0, STEP_TOKENS)),
}


class AbsentGpu:
    """Stands in for Triton's driver."""

    def __init__(self, capability):
        self._capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self._capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


class Graph:
    """Stands in for a CUDA graph. A replay notes the captured launches again."""

    @contextlib.contextmanager
    def capture(self, **options):
        first = len(launches)
        yield
        self._launches = launches[first:]

    def replay(self):
        launches.extend(self._launches)


class TorchLaunches(TorchDispatchMode):
    """Notes, and does not run, each call of torch that writes to a buffer: cuBLAS's products, and copies."""

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if not function._schema.is_mutable:
            return function(*arguments, **keywords)
        launches.append((str(function), None))
        return keywords.get("out", arguments[0])


def name_of(kernel):
    return f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}"


def compile_without_a_gpu(capability, only=""):
    """Makes a launch compile its kernel if its name matches `only`. Nothing is run."""

    def launcher(kernel, grid):
        def launch(*arguments, **options):
            name = name_of(kernel)
            if not re.search(only, name):
                launches.append((name, None))
                return
            binary = kernel.run(*arguments, grid=grid, warmup=True, **options)
            binaries[binary.hash] = binary
            launches.append((name, binary.hash))

        return launch

    triton.runtime.driver.set_active(AbsentGpu(capability))
    triton.runtime.JITFunction.__getitem__ = launcher
    torch.cuda.get_device_properties = lambda device=None: GPUS[capability]
    torch.cuda.graph_pool_handle = lambda: None
    torch.cuda.CUDAGraph = Graph
    torch.cuda.graph = Graph.capture


@functools.cache
def model_for(name, repeats):
    """Builds a model whose layer, or whose pattern of layer types, comes `repeats` times."""
    family, fields, ranks = MODELS[name]
    num_layers = repeats
    if "layer_types" in fields:
        fields = fields | {"layer_types": repeats * fields["layer_types"]}
        num_layers = len(fields["layer_types"])
    with tempfile.TemporaryDirectory() as folder:
        AutoConfig.for_model(family, num_hidden_layers=num_layers, **fields).save_pretrained(folder)
        config = read_config(Path(folder), trust_remote_code=False)
    return model_of(config, shard_of(config, 0, ranks))


def gpu_ops(dtype=torch.bfloat16, deterministic=False):
    ops = TritonOps(CPU, dtype, deterministic)
    ops.is_cuda = True
    return ops


def run_steps(model, lora_rank=0, **options):
    """Records the graphs and runs STEPS, on memory that is never touched. Returns how many launches each step made."""
    ops = gpu_ops(**options)
    layout = model.layout
    config = model.config
    top_k = config.moe.routing.top_k if config.moe else 0
    batch = Batch.empty(CPU, STEP_TOKENS, MAX_RUNNING, MAX_PAGES, top_k, 1 + len(model.cache_groups.windows))
    adapted = [*layout.adaptable, *layout.adaptable_experts]
    loras = LoraTables(layout, ops, STEP_TOKENS)
    loras._are_kernels_checked = True  # nothing runs here
    if lora_rank:
        loras.load({0: AdapterCopy(layout, dict.fromkeys(adapted, lora_rank), ops)}, highest_policy=8)
    buffers = dict(loras.buffers)
    for name, buffer in model.buffers.items():
        num_rows = max(1, buffer.rows_per_token * STEP_TOKENS)
        buffers[name] = torch.empty(num_rows, buffer.width, dtype=buffer.dtype or ops.activation_dtype)
    weights = {
        name: Weight(torch.empty(math.prod(shape), dtype=layout.dtype_of(name, ops)), shape)
        for name, shape in layout.parameters.items()
    }
    caches = {
        name: torch.empty(1, ops.page_values(spec), dtype=ops.activation_dtype)
        for name, spec in model.kv_caches.items()
    }
    logits = torch.empty(MAX_RUNNING, config.vocab_size)
    rope_tables = [rope.table(1) for rope in config.ropes]
    states = {name: torch.empty(1, *shape, dtype=dtype) for name, (shape, dtype) in model.states.items()}
    context = ForwardContext(
        ops, batch, weights, loras.by_parameter, buffers, caches, rope_tables, logits, None, states
    )

    def run(part):
        with TorchLaunches():
            part(context)

    layers, head = (functools.partial(run, part) for part in (model.forward, model.compute_logits))
    program = ops.record_with_head(layers, head, batch, model.attention_specs)
    counts = {}
    for name, host in STEPS.items():
        host = host._replace(window_tables=[host.page_table] * len(model.cache_groups.windows))
        batch.load(host)
        batch.output_rows.set(len(np.unique(host.slots)))
        ops.plan(batch, model.attention_specs, host)
        first = len(launches)
        program()
        counts[name] = len(launches) - first
    return counts


def run_self_check(model):
    """Also covers the kernels that are no part of a forward pass, such as the sampler's and the checked copy."""
    config = model.config
    routing = config.moe.routing if config.moe else None
    trial = self_check._Trial(gpu_ops())
    with TorchLaunches():
        list(trial.results(model.attention_specs, config.hidden_size, config.vocab_size, routing, for_gpu=True))


def launchable_kernels():
    """Returns the names of the product's Triton functions, but for the private ones that only kernels call."""
    names = set()
    for module in pkgutil.iter_modules(cuda.__path__, f"{cuda.__name__}."):
        members = vars(importlib.import_module(module.name)).values()
        names |= {name_of(member) for member in members if isinstance(member, triton.runtime.JITFunction)}
    return {name for name in names if "._" not in name}


def products_in(ir, layouts):
    """Returns the instruction and the number of rows of each `tl.dot` in a piece of Triton's GPU IR."""
    products = []
    for operation, rows, layout in PRODUCT.findall(ir):
        if operation == "warp_group_dot":
            products.append(("wgmma", int(rows)))
        else:
            products.append(("mma" if "nvidia_mma" in layouts[layout] else "ffma", int(rows)))
    return products


def innermost_loops(ir):
    """Yields the text of each loop that has no other inside it."""
    for match in LOOP.finditer(ir):
        inner_loops = list(innermost_loops(match[2]))
        yield from inner_loops or [match[2]]


def facts_of(binary):
    """Reads what the compiler made of a kernel."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(binary.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    ir = binary.asm["ttgir"]
    layouts = dict(re.findall(r"^(#\w+) = (.*)", ir, re.MULTILINE))
    in_flight = []  # for each loop with a product, the fewest groups of loads that its waits leave in flight
    for loop in innermost_loops(ir):
        if products_in(loop, layouts):
            in_flight.append(min(map(int, re.findall(r"async_wait.*num = (\d+)", loop)), default=0))
    return {
        "warps": binary.metadata.num_warps,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": binary.metadata.shared,
        "products": sorted(set(products_in(ir, layouts))),
        "in_flight": in_flight,
    }


def faults_of(facts, capability, in_float32=False):
    """Returns what would make a binary slow or keep it from loading. Exact float32 products have no tensor cores."""
    faults = []
    if facts["spilled"]:
        faults.append("spills registers")
    if facts["shared"] > GPUS[capability].shared_memory_per_multiprocessor - 1024:  # CUDA keeps that much
        faults.append("needs too much shared memory")
    if in_float32:
        return faults
    if any(kind == "ffma" for kind, _ in facts["products"]):
        faults.append("multiplies without tensor cores")
    if capability == 90 and any(kind == "mma" and rows >= WGMMA_ROWS for kind, rows in facts["products"]):
        faults.append("has no wgmma where its tile allows it")
    if 0 in facts["in_flight"]:
        faults.append("waits for all its loads in a loop of products")
    return faults


def compile_models(capability, models):
    """Returns the facts of each binary, and the launches that a layer of each model makes in each kind of step."""
    found = {}
    launches_per_layer = {}

    def note(user, in_float32=False):
        for name, key in dict.fromkeys(launches):
            if key and key not in found:
                facts = facts_of(binaries[key])
                faults = faults_of(facts, capability, in_float32)
                found[key] = {"name": name, **facts, "faults": faults, "users": []}
            if key:
                found[key]["users"].append(user)
        launches.clear()

    for name in models:
        one, two = (run_steps(model_for(name, repeats)) for repeats in (1, 2))
        launches_per_layer[name] = {step: two[step] - one[step] for step in STEPS}
        note(name)
    for name in [name for name in models if name in ("qwen3-8b", "qwen3-30b-a3b")]:
        run_self_check(model_for(name, 1))
        note(f"self-check of {name}")
    for name, options in OTHER_OPTIONS:
        if name in models:
            run_steps(model_for(name, 1), **options)
            note(f"{name} {options}", in_float32="dtype" in options)
    return list(found.values()), launches_per_layer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capability", type=int, choices=GPUS)
    parser.add_argument("--only", default="", help="a pattern for the names (module.kernel) to compile")
    parser.add_argument("--models", nargs="+", choices=MODELS)
    parser.add_argument("--json", action="store_true", help="print JSON, and leave the verdict to its reader")
    arguments = parser.parse_args()
    compile_without_a_gpu(arguments.capability, arguments.only)
    models = arguments.models or [name for name in MODELS if arguments.capability == 90 or name not in ONLY_FOR_H100]
    found, launches_per_layer = compile_models(arguments.capability, models)
    if arguments.json:
        print(json.dumps({"binaries": found, "launches": launches_per_layer, "kernels": sorted(launchable_kernels())}))
        return
    for binary in sorted(found, key=lambda binary: binary["name"]):
        figures = " ".join(f"{key}={binary[key]}" for key in list(binary)[1:-2] if binary[key] != [])
        print(binary["name"], figures, f"({binary['users'][0]})", *(f"FAULT: {fault}" for fault in binary["faults"]))
    for name, counts in launches_per_layer.items():
        print(f"launches a layer of {name}: {counts}")
    sys.exit(any(binary["faults"] for binary in found))


if __name__ == "__main__":
    main()
