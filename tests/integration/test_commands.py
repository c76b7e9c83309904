"""The commands as users get them: installed, and run outside the checkout."""

import json
import re
import sys
import sysconfig

import pytest
import support
from support import ROLLOUT, ROOT, assert_serves, output_of, serving
from support.word_models import word_model_folder

from trainer_bridge import RolloutClient


@pytest.mark.slow
def test_bench_reports_generation_syncs_and_the_roofline(tiny_folder):
    results = json.loads(output_of(*ROLLOUT, "bench", tiny_folder, "--workload", "tail", "--json"))
    assert 0 < results["tokens_per_second"]["tail"] < results["roofline_tokens_per_second"]["tail"]
    assert results["sync_seconds"].keys() == {"plain copy", "ipc", "broadcast", "http"}


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_demo_learns(tmp_path):
    printed = output_of(*ROLLOUT, "demo", cwd=tmp_path)
    first, last = map(float, re.search(r"from ([\d.]+) to ([\d.]+)", printed).groups())
    assert first < 0.4 and last >= 0.8
    assert max(map(float, re.findall(r"\d\.\de-\d\d", printed))) < 1e-3


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_outside_the_checkout(source, tiny_folder, model, tmp_path, monkeypatch):
    package, folder = f"git+file://{ROOT}", tmp_path / "environment"
    if source == "wheel":
        output_of(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
    output_of(sys.executable, "-m", "venv", folder)
    output_of(folder / "bin/pip", "install", "-q", "--no-deps", package)
    # Borrows the dependencies. Python follows no further .pth files from there, so the checkout stays out of reach.
    (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(support, "ROLLOUT", [folder / "bin/rollout"])
    assert str(folder) in output_of(folder / "bin/python", "-c", "import rollout; print(rollout.__file__)")
    assert "Reward went" in output_of(*support.ROLLOUT, "demo", "--steps", 1)
    with serving(tiny_folder, "--device", "cpu") as server, RolloutClient(server.url) as client:
        assert_serves(client, model)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_generation_example_prints_its_samples():
    printed = output_of(sys.executable, ROOT / "examples/generate.py")
    logprobs = re.findall(r"^version 0, logprob +(\S+): ", printed, re.MULTILINE)
    assert len(logprobs) == 8 and all(float(logprob) < 0 for logprob in logprobs)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_training_example_syncs_after_each_step():
    steps = re.findall(r"version (\d+): .* gap (\S+)", output_of(sys.executable, ROOT / "examples/train.py"))
    assert [version for version, _ in steps] == ["1", "2"] and max(float(gap) for _, gap in steps) < 1e-3


@pytest.mark.parametrize(
    "example",
    [
        pytest.param("async_loop.py", marks=pytest.mark.slow),
        pytest.param("tool_loop.py", marks=pytest.mark.slow),
        pytest.param("trl_grpo.py", marks=pytest.mark.trl),
    ],
)
def test_a_training_example_runs_on_a_tiny_model(example, tmp_path):
    printed = output_of(sys.executable, ROOT / "examples" / example, word_model_folder(tmp_path), 3, cwd=tmp_path)
    gaps = list(map(float, re.findall(r"logprob gap (\S+)", printed)))
    assert gaps and max(gaps) < 1e-3 and "step 3" in printed


@pytest.mark.trl
def test_the_trl_benchmark_runs(tmp_path):
    benchmark = ROOT / "benchmarks/trl_generation.py"
    assert output_of(sys.executable, benchmark, word_model_folder(tmp_path), cwd=tmp_path).count("x |") == 2


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_gpu_check_rehearses(tmp_path):
    jobs = [
        "8B default",
        "8B sync",
        "8B deterministic",
        "8B transformers",
        "MoE",
        "NCCL",
        "sweep",
        "constants",
        "engine",
    ]
    flags = ["--rehearse", "--seconds", 1100, "--logs", tmp_path, "--only", *jobs]
    table = output_of(sys.executable, ROOT / "benchmarks/gpu_check.py", *flags)
    assert all(
        word in table for word in ("roofline", "multi-turn", "transformers", "wake", "assumed", "tiles", "passed")
    )
    assert "not run" not in table


@pytest.mark.slow
def test_the_readme_example_runs():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert len(re.findall(r" \[0(?:, 0)*\]\n", output_of(sys.executable, "-c", code))) == 4  # a sample may be one token
