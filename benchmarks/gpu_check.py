"""Runs the GPU tests and benchmarks within a time limit, carries on past failures, and prints one table.

It needs no network and no model files: the models are random weights of real shapes. Wheels in .whl/ stand in for
packages that this Python lacks. With --rehearse it runs on CPU at toy sizes, which says nothing about speed.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
GRACE_SECONDS = 15  # for an interrupted job to print its tracebacks
NEEDED = [
    "aiohttp",
    "cuda",
    "greenlet",
    "hypothesis",
    "jsonschema",
    "llguidance",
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


class Job(NamedTuple):
    """A command that runs tests or a benchmark."""

    name: str
    command: list
    seconds: float  # the most that it may take


def jobs(rehearse, logs, num_gpus):
    """Lists the jobs, with those first that tell the most about what no CPU can show."""

    def tests(name, seconds, *selection, workers=0):
        flags = ["-v", "--tb=short", "--durations=10", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
        if workers and not rehearse:
            flags += ["-n", str(workers)]
        return Job(name, [sys.executable, "-m", "pytest", *flags, *selection], seconds)

    def script(name, seconds, file, *arguments):
        flags = ["--rehearse"] if rehearse else []
        return Job(name, [sys.executable, ROOT / "benchmarks" / file, *arguments, *flags], seconds)

    def bench(shape, job, seconds, *workloads, tp_size=1, name=None):
        rates_file = logs / f"{shape}-tp{tp_size}-rates.json"
        arguments = [job, shape, rates_file, "--tp-size", str(tp_size), "--workloads", *workloads]
        return script(f"{shape} {name or job}", seconds, "gpu_bench.py", *arguments)

    def accuracy(shape):
        return script(f"{shape} accuracy", 90, "gpu_accuracy.py", "Qwen3.5-0.8B" if rehearse else shape)

    def tensor_parallel(shape, tp_size, seconds, nccl_only=False):
        job = bench(shape, "default", seconds, "1k/1k", "2k/256", tp_size=tp_size, name=f"TP {tp_size}")
        if nccl_only:  # without multicast the engine leaves symmetric memory alone
            job = Job(f"{job.name} NCCL", ["env", "TORCH_SYMM_MEM_DISABLE_MULTICAST=1", *job.command], seconds)
        return [job] if tp_size <= num_gpus else []

    gpu_only = ["tests/kernels/test_gpu_path.py", "-m", "cuda"]
    kernel_tests = ["-m", "triton and not slow and not cuda"]
    engine_tests = ["-m", "cuda and not slow", "--ignore", "tests/kernels/test_gpu_path.py"]
    if rehearse:
        kernel_tests += ["-k", "self_check"]
        engine_tests = ["-k", "pushing_b"]
    return [
        # These run one at a time, because they measure the GPU's free memory.
        tests("GPU-only tests", 200, *gpu_only, "-k", "not flashinfer"),
        tests("kernel tests", 120, *kernel_tests, workers=8),
        bench("8B", "default", 170, "1k/1k", "2k/256", "multi-turn", "tail"),
        *(accuracy(shape) for shape in ("Qwen3.5-9B", "gpt-oss-20b", "gemma-4-E4B")),
        script("constants", 60, "gpu_constants.py", logs / "constants.json"),
        bench("8B", "sync", 60),
        script("attention sweep", 120, "sweep_attention.py"),
        script("MoE sweep", 120, "sweep_moe.py"),
        bench("30B-A3B", "default", 150, "2k/256", "1k/1k", name="MoE"),
        *(bench(shape, "default", 90, "2k/256") for shape in ("Qwen3.5-9B", "gpt-oss-20b", "gemma-4-E4B")),
        *tensor_parallel("8B", 2, 100),
        # FlashInfer builds its kernels with nvcc at first use, which takes minutes.
        bench("8B", "flashinfer", 330, "1k/1k", "2k/256", "tail"),
        bench("8B", "default", 130, "long", name="long answers"),
        tests("engine tests", 240, *engine_tests, workers=4),
        bench("8B", "deterministic", 100, "1k/1k", "2k/256", "tail"),
        *tensor_parallel("72B", 8, 180),
        *tensor_parallel("8B", 2, 100, nccl_only=True),
        bench("8B", "transformers", 150, "2k/256", "1k/1k"),
        tests("flashinfer tests", 300, *gpu_only, "-k", "flashinfer"),
        tests("model tests", 120, "tests/integration/test_families.py", "-m", "cuda and slow", workers=4),
        bench("0.6B", "default", 60, "1k/1k", "2k/256"),
        bench("0.6B", "transformers", 90, "2k/256", "1k/1k"),
    ]


def run(job, log_file):
    """Runs a job with all its output in `log_file`. Returns its exit code, or None if it ran out of time."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    with log_file.open("w") as log:
        process = subprocess.Popen(
            job.command,
            cwd=ROOT,
            env=environment,
            stdout=log,
            stderr=log,
            start_new_session=True,
            # A script that a shell runs in the background inherits an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
    try:
        return process.wait(job.seconds)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)  # pytest then prints the failures so far, and Python where it was
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):  # whatever is left would hold the GPU's memory
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def result_of(job, logs):
    """Runs a job. Returns whether it failed, and its rows of the table."""
    log_file = logs / f"{job.name.replace(' ', '-')}.log"
    print(f"{job.name}: {log_file}", file=sys.stderr)
    code = run(job, log_file)
    lines = log_file.read_text(errors="replace").strip().splitlines() or [""]
    rows = []
    for line in lines:
        if line.startswith("ROW "):
            what, figure, goal, met = json.loads(line.removeprefix("ROW "))
            rows.append([what, figure, goal, "ok" if met else "short"])
    if code != 0 or not rows:
        verdict = {0: "ok", None: "out of time"}.get(code, "FAILED")
        rows.append(["", lines[-1].strip("= ")[:80], "", verdict])
    if code != 0:
        print(*lines[-30:], sep="\n", file=sys.stderr)
    return {"failed": code != 0, "rows": rows}


def run_jobs(chosen, logs, seconds, resume):
    """Runs the jobs that fit in `seconds`. Returns all results by name, which are also saved after each job."""
    results_file = logs / "results.json"
    results = json.loads(results_file.read_text()) if results_file.exists() else {}
    if not resume:
        for job in chosen:
            results.pop(job.name, None)
        results_file.write_text(json.dumps(results, indent=1))
    deadline = time.monotonic() + seconds - GRACE_SECONDS
    for number, job in enumerate([job for job in chosen if job.name not in results]):
        seconds_left = deadline - time.monotonic()
        if number > 0 and job.seconds > seconds_left:
            continue  # a job that is cut short tells little, so it waits for the next run
        results[job.name] = result_of(job._replace(seconds=min(job.seconds, seconds_left)), logs)
        results_file.write_text(json.dumps(results, indent=1))
    return results


def borrow_wheels(folder):
    """Unpacks the wheels of missing packages into `folder`, for this run alone."""
    installed = {re.sub(r"[-.]", "_", each.name.lower()) for each in importlib.metadata.distributions()}
    os.makedirs(folder)
    for wheel in sorted((ROOT / ".whl").glob("*.whl")):
        package = wheel.name.partition("-")[0].lower()
        if package not in installed:
            shutil.unpack_archive(wheel, folder, "zip")
    sys.path.append(folder)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), folder]))
    if missing := [name for name in NEEDED if not importlib.util.find_spec(name)]:
        print(f"Jobs may fail for want of {', '.join(missing)}. Put their wheels in {ROOT / '.whl'}", file=sys.stderr)


def show_table(title, chosen, results):
    from rich.console import Console
    from rich.table import Table

    table = Table("Job", "What", "Figure", "Goal", "Result", title=title)
    for job in chosen:
        rows = results[job.name]["rows"] if job.name in results else [["", "", "", "not run"]]
        for row in rows:
            table.add_row(job.name, *row)
    Console(markup=False, width=120).print(table)
    if any(job.name not in results for job in chosen):
        print("Some jobs did not fit in the time. Run again with --resume for those.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run on CPU, at toy sizes")
    parser.add_argument("--seconds", type=float, default=550, help="for everything")
    parser.add_argument("--only", nargs="+", default=[""], help="the jobs whose names hold one of these words")
    parser.add_argument("--logs", type=Path, default=ROOT / "build/gpu-check", help="the folder for logs and results")
    parser.add_argument("--resume", action="store_true", help="skip the jobs that have a result in that folder")
    arguments = parser.parse_args()
    logs = arguments.logs.resolve()
    if arguments.rehearse:
        logs /= "rehearsal"  # so that its results are never taken for a GPU's
    logs.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory() as scratch:
        borrow_wheels(os.path.join(scratch, "packages"))
        import torch

        if not arguments.rehearse and not torch.cuda.is_available():
            sys.exit("torch sees no GPU. To check this script on CPU, pass --rehearse")
        all_jobs = jobs(arguments.rehearse, logs, num_gpus=2 if arguments.rehearse else torch.cuda.device_count())
        chosen = [job for job in all_jobs if any(word in job.name for word in arguments.only)]
        if arguments.rehearse or not importlib.util.find_spec("flashinfer"):
            print("FlashInfer's jobs are left out: they need it and a GPU", file=sys.stderr)
            chosen = [job for job in chosen if "flashinfer" not in job.name]
        results = run_jobs(chosen, logs, arguments.seconds, arguments.resume)
        machine = "A rehearsal on CPU" if arguments.rehearse else torch.cuda.get_device_name()
        show_table(f"{machine}, torch {torch.__version__}", chosen, results)
    sys.exit(any(results[job.name]["failed"] for job in chosen if job.name in results))


if __name__ == "__main__":
    main()
