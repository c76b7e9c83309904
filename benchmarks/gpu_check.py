"""Runs the GPU tests and benchmarks within a time limit, carries on past failures, and prints one table.

It needs no network and no model files: the models are random weights of real shapes. Wheels in .whl/ stand in for
packages that this Python lacks. With --rehearse it runs on CPU at toy sizes, which says nothing about speed.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
QWEN3 = {"vocab_size": 151936, "head_dim": 128, "num_key_value_heads": 8, "max_position_embeddings": 40960}
MODELS = {  # hidden size, MLP size, layers, heads, tied
    "0.6B": (1024, 3072, 28, 16, True),
    "8B": (4096, 12288, 36, 32, False),
}
LENGTHS = [(1024, 1024), (2048, 256)]
PROMPTS = SAMPLES = 16
NEEDED = [
    "aiohttp",
    "cuda",
    "hypothesis",
    "msgspec",
    "numba",
    "peft",
    "psutil",
    "prometheus_client",
    "pytest",
    "pytest_timeout",
    "rich",
    "tqdm",
    "transformers",
    "triton",
    "typer",
    "uvloop",
    "xdist",
    "zmq",
]


class Bench:
    """Each method is one job, run in a process of its own. It yields rows of (what, figure, goal, whether met)."""

    def __init__(self, size, rehearse, folder):
        import torch
        from transformers import AutoConfig

        hidden, mlp, layers, heads, tied = (64, 96, 2, 8, True) if rehearse else MODELS[size]
        sizes = {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers}
        fields = QWEN3 | sizes | {"num_attention_heads": heads, "tie_word_embeddings": tied, "dtype": torch.bfloat16}
        self.config = AutoConfig.for_model(
            "qwen3", **fields | ({"vocab_size": 512, "head_dim": 16} if rehearse else {})
        )
        self.config.save_pretrained(folder)
        self.size, self.folder, self.device = size, folder, "cpu" if rehearse else "cuda"
        self.lengths = [(prompt // 32, output // 64) if rehearse else (prompt, output) for prompt, output in LENGTHS]
        self.rates_file = Path(folder) / "rates.json"
        self.rates = json.loads(self.rates_file.read_text()) if self.rates_file.exists() else {}

    def work(self, prompt, output):
        from rollout.bench import workloads

        ids = workloads.corpus(None, self.config.vocab_size)
        return [(ids[i * prompt : (i + 1) * prompt], output) for i in range(PROMPTS) for _ in range(SAMPLES)]

    def engine(self, **options):
        from rollout import Engine

        tokens = 1024 + max(PROMPTS * (prompt + SAMPLES * (output + 64)) for prompt, output in self.lengths) * 17 // 16
        if self.size == "8B" and self.device == "cuda":  # 42 GB of KV leaves no room for a second copy of the weights
            options = {"staging": False} | options
        options = {"kv_cache_tokens": tokens} | options
        return Engine(self.folder, device=self.device, initial_weights="random", **options)

    def rates_of(self, **options):
        from rollout.bench.measure import tokens_per_second

        with self.engine(**options) as engine:
            tokens_per_second(engine, self.work(self.lengths[0][0], 4))
            for lengths in self.lengths:
                yield f"{lengths[0]} in, {lengths[1]} out", lengths, tokens_per_second(engine, self.work(*lengths))

    def throughput(self):
        import torch

        from rollout.bench import roofline
        from rollout.models.reading import read_config

        config = read_config(Path(self.folder), trust_remote_code=False)
        machine = roofline.measure_machine(self.device, torch.bfloat16, os.cpu_count())
        torch.cuda.empty_cache()
        for name, lengths, rate in self.rates_of():
            self.rates[name] = rate
            self.rates_file.write_text(json.dumps(self.rates))
            seconds = roofline.least_seconds(self.work(*lengths), config, machine, 2, 2)
            share = rate * seconds / (PROMPTS * SAMPLES * lengths[1])
            yield name, f"{rate:.0f} tokens/s, {share:.0%} of the roofline", "70%", share >= 0.7

    def deterministic(self):
        for name, _, rate in self.rates_of(deterministic=True):
            cost = self.rates.get(name, math.nan) / rate - 1
            yield name, f"{rate:.0f} tokens/s, {cost:+.0%} time", "+15%", cost <= 0.15

    def flashinfer(self):
        for name, _, rate in self.rates_of(kernels="flashinfer"):
            yield name, f"{rate:.0f} tokens/s, {rate / self.rates.get(name, math.nan):.2f}x Triton", "", True

    def model(self):
        import torch
        from transformers import AutoModelForCausalLM

        with torch.device(self.device):
            return AutoModelForCausalLM.from_config(self.config).eval()

    def transformers(self):
        from transformers import ContinuousBatchingConfig, GenerationConfig

        model, memory = self.model(), {"num_blocks": 512, "max_batch_tokens": 256} if self.device == "cpu" else {}
        for prompt, output in reversed(self.lengths):
            name, prompts = f"{prompt} in, {output} out", [ids for ids, _ in self.work(prompt, output)]
            sampling = GenerationConfig(max_new_tokens=output, do_sample=True, top_k=0, eos_token_id=-1, pad_token_id=0)
            started = time.perf_counter()
            results = model.generate_batch(prompts, sampling, ContinuousBatchingConfig(**memory), progress_bar=False)
            rate = sum(len(result.generated_tokens) for result in results.values()) / (time.perf_counter() - started)
            ratio = self.rates.get(name, math.nan) / rate
            yield name, f"{rate:.0f} tokens/s, ours is {ratio:.1f}x", "2x", ratio >= 2

    def sync(self):
        from rollout import SamplingParams

        def at_most(name, seconds, goal):
            return name, f"{seconds * 1e3:.0f} ms", f"{goal * 1e3:.0f} ms", seconds <= goal

        started = time.perf_counter()
        with self.engine(staging=True, kv_cache_tokens=32768) as engine:
            engine.generate([[1]], SamplingParams(max_tokens=1))
            yield at_most("first token", time.perf_counter() - started, 15)
            weights = self.model().state_dict()
            yield at_most("ipc", min(engine.update_weights(weights).seconds for _ in range(4)), 0.06)
            load = engine.stream([[1] * 64], SamplingParams(n=16, ignore_eos=True))
            next(load)
            stalls = sorted(engine.update_weights(weights, in_flight="keep").stall_seconds for _ in range(5))
            yield at_most("stall with keep", stalls[2], 0.015)
            load.close()
            engine.sleep()
            started = time.perf_counter()
            engine.wake()
            yield at_most("wake", time.perf_counter() - started, 1)


def run(command, seconds):
    """The command's exit code, or None if it ran out of time, and its output."""
    environment = os.environ | {"PYTHONPATH": f"{ROOT}:{os.environ.get('PYTHONPATH', '')}", "HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True)
        try:
            code = process.wait(seconds)
        except subprocess.TimeoutExpired:
            code = None
            os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        return code, log.read()


def jobs(rehearse, folder):
    """Name, command and the most seconds, most telling first. The last ones run only if the others leave time."""

    def tests(*selection):
        flags = ["-v", "--tb=short", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
        return [sys.executable, "-m", "pytest", *flags, *selection]

    def bench(job, size, seconds):
        place = os.path.join(folder, size)
        return (
            f"{size} {job}",
            [sys.executable, __file__, "--job", job, size, place, *["--rehearse"] * rehearse],
            seconds,
        )

    workers = [] if rehearse else ["-n", "8"]
    yield (
        "kernel tests",
        tests("-m", "triton and not slow and not cuda", *(["-k", "self_check"] if rehearse else workers)),
        70,
    )
    yield "engine tests", tests(*(["-k", "pushing_b"] if rehearse else ["-m", "cuda and not slow", "-n", "4"])), 110
    yield from (bench("throughput", "0.6B", 45), bench("throughput", "8B", 65), bench("sync", "8B", 40))
    yield from (bench("deterministic", "0.6B", 35), bench("deterministic", "8B", 60))
    yield from (bench("transformers", "0.6B", 70), bench("flashinfer", "0.6B", 90))
    if not rehearse:
        yield "model tests", tests("-m", "cuda and slow", "-n", "4", "tests/test_families.py"), 90
    yield from (bench("transformers", "8B", 120), bench("flashinfer", "8B", 70))


def borrow_wheels(folder):
    """Unpacks the wheels of missing packages into `folder`, for this run alone."""
    installed = {re.sub(r"[-.]", "_", each.name.lower()) for each in importlib.metadata.distributions()}
    wheels = [w for w in sorted((ROOT / ".whl").glob("*.whl")) if w.name.partition("-")[0].lower() not in installed]
    os.makedirs(folder)
    for wheel in wheels:
        shutil.unpack_archive(wheel, folder, "zip")
    sys.path.append(folder)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), folder]))
    if missing := [name for name in NEEDED if not importlib.util.find_spec(name)]:
        print(f"Jobs may fail for want of {', '.join(missing)}. Put their wheels in {ROOT / '.whl'}", file=sys.stderr)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--seconds", type=float, default=460, help="for everything")
    parser.add_argument("--only", nargs="+", default=[""], help="the jobs whose names hold one of these words")
    parser.add_argument("--job", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        job, size, folder = arguments.job
        for row in getattr(Bench(size, arguments.rehearse, folder), job)():
            print("ROW", json.dumps(row), flush=True)
        return

    scratch = tempfile.TemporaryDirectory()
    borrow_wheels(os.path.join(scratch.name, "packages"))
    import torch
    from rich import print as show
    from rich.markup import escape
    from rich.table import Table

    if not arguments.rehearse and not torch.cuda.is_available():
        sys.exit("torch sees no GPU. To check this script on CPU, pass --rehearse")
    title = "A rehearsal on CPU" if arguments.rehearse else torch.cuda.get_device_name()
    table = Table("Job", "What", "Figure", "Goal", "Result", title=f"{title}, torch {torch.__version__}")
    deadline, failed = time.monotonic() + arguments.seconds, False
    with scratch as folder:
        for name, command, seconds in jobs(arguments.rehearse, folder):
            if not any(word in name for word in arguments.only):
                continue
            seconds = min(seconds, deadline - time.monotonic())
            if "flashinfer" in name and (arguments.rehearse or not importlib.util.find_spec("flashinfer")):
                table.add_row(name, "", "", "", "no FlashInfer")
                continue
            if seconds < 10:
                table.add_row(name, "", "", "", "not run")
                continue
            print(f"{name}...", file=sys.stderr)
            code, output = run(command, seconds)
            for what, figure, goal, met in (json.loads(line[4:]) for line in output.splitlines() if line[:4] == "ROW "):
                table.add_row(name, what, figure, goal, "ok" if met else "short")
            if code != 0 or "tests" in name:
                last_line = escape((output.strip().splitlines() or [""])[-1][:80])
                table.add_row(name, "", last_line, "", {0: "ok", None: "out of time"}.get(code, "FAILED"))
            if code != 0:
                failed = True
                print(output[-3000:], file=sys.stderr)
    show(table)
    sys.exit(failed)


if __name__ == "__main__":
    main()
