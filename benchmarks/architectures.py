"""`group` and `turns` on random models with recurrent states or sliding windows, beside vLLM or transformers.

Both sides compute in float32, on the same checkpoint in bfloat16 and the same requests. transformers' `generate` is
the peer of the general path, and of Qwen3.5, which vLLM's CPU build runs only in bfloat16. On two cores, the whole
takes some minutes with `--shrink 4`.
"""

import argparse
import contextlib
import tempfile
from pathlib import Path

import torch
from models import generate_rate
from shapes import SHAPES
from throughput import vllm
from transformers import AutoConfig, AutoModelForCausalLM

from rollout import Engine
from rollout.bench import roofline, workloads
from rollout.bench.measure import tokens_per_second
from rollout.models.registry import read_config

MAX_MODEL_LEN = 2048
BESIDE_VLLM = {"gpt-oss", "Gemma-4"}
LARGEST = "Qwen3.5-0.8B"  # it is shrunk twice as much as the others
MODELS = {
    "Qwen3.5-0.8B": SHAPES["Qwen3.5-0.8B"],
    "gpt-oss": SHAPES["gpt-oss-20b"]
    | {
        "vocab_size": 49152,
        "hidden_size": 768,
        "intermediate_size": 768,
        "num_hidden_layers": 8,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
    },
    "Gemma-4": SHAPES["gemma-4-E4B"]
    | {
        "vocab_size": 49152,
        "vocab_size_per_layer_input": 49152,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "hidden_size_per_layer_input": 64,
        "num_hidden_layers": 12,
        "num_kv_shared_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
    },
    "LFM2": {  # a convolution hybrid, which takes the general path
        "model_type": "lfm2",
        "vocab_size": 49152,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 8,
        "full_attn_idxs": [2, 5, 7],
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
    },
    "Granite-4-H": {  # a Mamba-2 hybrid, which also does; its layers have the sizes of Granite 4.0 H 350M's
        "model_type": "granitemoehybrid",
        "vocab_size": 49152,
        "hidden_size": 768,
        "shared_intermediate_size": 2048,
        "num_local_experts": 0,
        "num_hidden_layers": 8,
        "layer_types": ["mamba"] * 5 + ["attention"] + ["mamba"] * 2,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "mamba_n_heads": 48,
        "mamba_d_head": 32,
        "mamba_d_state": 128,
    },
}


def checkpoint_of(name, root):
    """Returns the folder of a random model, which is made once."""
    folder = root / name
    if not (folder / "model.safetensors").exists():
        torch.manual_seed(0)
        config = AutoConfig.for_model(**MODELS[name])
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def shrunk(shape, factor):
    """Divides the number of prompts and the answers' lengths. A prompt keeps its length and its group."""
    return shape._replace(
        num_prompts=max(1, shape.num_prompts // factor),
        median_output_length=max(1, shape.median_output_length // factor),
        max_output_length=shape.max_output_length // factor,
    )


@contextlib.contextmanager
def peer_of(name, folder, vllm_python):
    """Yields the peer's name, and a function from work and its number of turns to the peer's rate."""
    if name in BESIDE_VLLM:
        with vllm(vllm_python, folder, "float32", skip_tokenizer_init=True) as peer:
            yield "vLLM", lambda work, num_turns: peer(work, num_turns, ignore_eos=True)[0]
    else:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        # It computes every turn's whole history, so its first turn is its fastest. Only that one is timed.
        yield "transformers", lambda work, num_turns: generate_rate(model, work)


def compare(name, arguments):
    """Yields the cells of a model's rows."""
    folder = checkpoint_of(name, arguments.folder)
    config = read_config(folder, trust_remote_code=False)
    token_ids = workloads.corpus(None, config.vocab_size)
    factor = 2 * arguments.shrink if name == LARGEST and arguments.shrink > 1 else arguments.shrink
    shapes = {workload: shrunk(workloads.SHAPES[workload], factor) for workload in arguments.workloads}
    works = {workload: (workloads.build(shape, token_ids), shape.num_turns) for workload, shape in shapes.items()}
    warm_up = [(token_ids[:40], 3), (token_ids[40:80], 4)]

    with Engine(folder, device="cpu", dtype=arguments.dtype, max_model_len=MAX_MODEL_LEN) as engine:
        tokens_per_second(engine, warm_up)
        ours = {workload: tokens_per_second(engine, *work) for workload, work in works.items()}
        dtype = getattr(torch, arguments.dtype)
        machine = roofline.measure_machine("cpu", torch.float32, engine.status().threads)
    peer_name, theirs = "", {}
    if arguments.vllm_python:
        with peer_of(name, folder, arguments.vllm_python) as (peer_name, peer):
            peer(warm_up, 1)
            theirs = {workload: peer(*work) for workload, work in works.items()}

    for workload, rate in ours.items():
        best = roofline.best_rate(workloads.as_episodes(*works[workload]), config, machine, dtype.itemsize, 4)
        peer_cells = [f"{theirs[workload]:.1f}", f"{rate / theirs[workload]:.2f}×"] if theirs else ["", ""]
        yield name, workload, f"{rate:.1f}", f"{rate / best:.0%}", peer_name, *peer_cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "vllm_python", nargs="?", help="the Python of an environment made by install-vllm; else no peer runs"
    )
    parser.add_argument("--only", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--workloads", nargs="+", choices=workloads.SHAPES, default=["group", "turns"])
    parser.add_argument("--shrink", type=int, default=1, help="divides the number of prompts and the answers' lengths")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16", help="of rollout's weights")
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir()) / "rollout-random-models")
    arguments = parser.parse_args()
    print("| Model | Workload | rollout | Of roofline | Peer | Peer's rate | Ratio |\n" + "|---" * 7 + "|")
    for name in arguments.only:
        for row in compare(name, arguments):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
