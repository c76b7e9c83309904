"""`rollout generate`, mostly as a process."""

import asyncio
import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pandas
import pytest
import torch
from msgspec.structs import asdict
from support import PROMPTS, ROLLOUT, ROOT, bits, gaps, running, saved, tiny_model, wait_until
from support.cli import run_rollout
from support.word_models import word_model_folder, word_tokenizer
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollout import RolloutError, Sample, SampleDelta, SamplingParams
from rollout.cli import generate
from rollout.cli.main import app
from rollout.cli.prompt_files import PromptFile
from rollout.cli.replay import replay_difference
from rollout.cli.sample_files import Output
from rollout.frontend.startup import start_engine
from rollout.protocol.commands import GetStatus, Progress, Started
from rollout.protocol.options import EngineOptions

SAMPLE = Sample(request_id="", prompt_index=0, prompt_ids=[3], seed=1, finish_reason="stop")
# Commit 5eeb836 wrote samples.jsonl with these flags. It was then cut in the middle of its eighth line.
FORMAT1 = ROOT / "tests/data/format1"
FORMAT1_FLAGS = ["-n", 2, "--max-tokens", 12, "--temperature", 0.8, "--top-p", 0.95, "--seed", 7, "--device", "cpu"]


def jsonl(path, values):
    path.write_text("".join(json.dumps(value) + "\n" for value in values))
    return path


def rows_of(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def sample_of(row):
    return Sample(request_id="", **{name: row[name] for name in row.keys() & set(Sample.__struct_fields__)})


def test_a_straggler_neither_empties_the_engine_nor_fills_memory(tmp_path, monkeypatch):
    class Engine:
        """The first prompt ends only when no other is coming."""

        started = running = most = ahead = 0

        async def call(self, command):
            return Started([SAMPLE])

        async def generate(self, command):
            self.started, self.running = self.started + 1, self.running + 1
            self.most, is_first = max(self.most, self.running), self.started == 1
            yield Started(command.prompts[0].samples)
            for _ in range(2000 if is_first else 5):
                await asyncio.sleep(0)
            self.running, self.ahead = self.running - 1, self.started if is_first else self.ahead
            yield Progress([SampleDelta(index=0, finish_reason="stop")])

    monkeypatch.setattr(generate, "_MAX_BUFFERED_SAMPLES", 100)
    engine, entries = Engine(), PromptFile(jsonl(tmp_path / "p", [[3]] * 500))
    with (tmp_path / "s").open("a+b") as file:
        sampler = generate._FileSampler(engine, SamplingParams(), False, Output(file, "s"))
        asyncio.run(sampler.sample_all(entries, 8, tqdm(disable=True)))
    assert 16 <= engine.most <= 18 and 100 < engine.ahead < 120
    assert [row["prompt_index"] for row in rows_of(tmp_path / "s")] == list(range(500))


@pytest.mark.slow
def test_a_run_goes_on_in_mid_line_with_the_samples_of_one_call(engine, device, tiny_folder, tmp_path):
    ids = [[3 + i] * (1 + i) for i in range(40)]
    prompts, path = jsonl(tmp_path / "p", [{"id": i, "q": each} for i, each in enumerate(ids)]), tmp_path / "s"
    command = ["generate", tiny_folder, prompts, "-o", path, "--prompt-key", "q", "-n", 3, "--max-tokens", 30]
    command += ["--seed", 5, "--prompt-logprobs", "--max-running", 8, "--device", device, "--deterministic"]
    assert "has 120 samples" in run_rollout(*command).stdout
    expected = engine.generate(ids, SamplingParams(n=3, max_tokens=30, seed=5))
    assert [(row["token_ids"], row["logprobs"]) for row in rows_of(path)] == bits(expected)
    assert [(row["id"], row["sibling"]) for row in rows_of(path)] == [divmod(i, 3) for i in range(120)]
    whole = path.read_bytes()
    path.write_bytes(b"".join(whole.splitlines(keepends=True)[:11])[:-20])
    assert "10 were there already" in run_rollout(*command).stdout and path.read_bytes() == whole


@pytest.mark.slow
def test_a_run_that_is_stopped_in_any_way_ends_as_an_uninterrupted_one(tiny_folder, tmp_path):
    prompts, path = jsonl(tmp_path / "p", [[3 + i % 200, 5] for i in range(400)]), tmp_path / "s"
    command = ["generate", tiny_folder, prompts, "-n", 2, "--max-tokens", 200, "--max-running", 8, "--device", "cpu"]
    assert run_rollout(*command, "-o", tmp_path / "whole", "--dp-size", 2).returncode == 0
    path.touch()

    def heed_ctrl_c():  # which the children of a shell's background job ignore
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    for fate in (signal.SIGINT, signal.SIGKILL):
        before = path.stat().st_size
        with running(*ROLLOUT, *command, "-o", path, stderr=subprocess.PIPE, preexec_fn=heed_ctrl_c) as process:
            wait_until(lambda before=before: path.stat().st_size > before + 50_000, 200)
            process.send_signal(signal.SIGSTOP)
            assert "Another run" in run_rollout(*command, "-o", path).stderr
            process.send_signal(fate)
            process.send_signal(signal.SIGCONT)
            assert "Traceback" not in process.communicate(timeout=60)[1] and process.returncode
    assert run_rollout(*command, "-o", path).returncode == 0 and path.read_bytes() == (tmp_path / "whole").read_bytes()
    assert "compute_dtype was unset" in run_rollout(*command, "-o", path, "--compute-dtype", "bfloat16").stderr
    command[1] = saved(tiny_model(seed=1), tmp_path / "other")
    assert "other settings: weights was" in run_rollout(*command, "-o", path).stderr


@pytest.mark.slow
def test_text_and_chat_are_tokenised_and_checked_before_any_work(tmp_path):
    folder, path, tokenizer = word_model_folder(tmp_path / "model"), tmp_path / "s", word_tokenizer(16)
    chat, tools = [{"role": "user", "content": "w9 7"}], [{"type": "function", "function": {"name": "add"}}]
    lines = ["w9 7", {"messages": chat}, {"messages": chat, "tools": tools}, [4] * 300]
    command = ["generate", folder, tmp_path / "p", "-o", path, "--chat", "--max-model-len", 200, "--stop", "w10"]
    jsonl(tmp_path / "p", [*lines, [4, 16]])
    assert "line 5: the prompt must be token ids from 0 to 15" in run_rollout(*command).stderr and not path.read_bytes()
    jsonl(tmp_path / "p", lines)
    done = run_rollout(*command)
    assert "line 4" in done.stderr and "1 error" in done.stdout
    *rows, too_long = rows_of(path)
    assert too_long["finish_reason"] == "error" and "no room" in too_long["error"]
    for row, offered in zip(rows, [None, None, tools], strict=True):
        expected = tokenizer.apply_chat_template(chat, offered, add_generation_prompt=True, return_dict=False)
        assert row["prompt_ids"] == expected and "w10" not in row["text"]
        assert gaps(AutoModelForCausalLM.from_pretrained(folder), sample_of(row)).max() < 1e-3


@pytest.mark.slow
def test_a_half_written_file_of_format_1_resumes_only_with_its_own_model(tmp_path):
    path = Path(shutil.copy(FORMAT1 / "samples.jsonl", tmp_path))
    stored = path.read_bytes()
    other = Path(shutil.copytree(FORMAT1 / "model", tmp_path / "other"))
    (other / "config.json").write_text((other / "config.json").read_text().replace("10000.0", "20000.0"))
    arguments = [FORMAT1 / "prompts.jsonl", "-o", path, *FORMAT1_FLAGS]
    assert "other weights or another config" in run_rollout("generate", other, *arguments).stderr
    assert path.read_bytes() == stored

    (tmp_path / "judge.py").write_text("def is_even(row):\n    return row['id'] % 2 == 0\n")
    done = run_rollout("generate", FORMAT1 / "model", *arguments, "--reward", "judge:is_even", cwd=tmp_path)
    assert "pass@2      0.5000" in done.stdout
    assert [line["reward"] for line in rows_of(tmp_path / "samples.jsonl.rewards.jsonl")] == [1, 1, 0, 0] * 3
    assert "has 12 samples" in done.stdout and "7 were there already" in done.stdout
    assert path.read_bytes().startswith(stored[: stored.rindex(b"\n") + 1])
    rows = rows_of(path)
    assert [(row["id"], row["sibling"]) for row in rows] == [divmod(i, 2) for i in range(12)]
    assert [row["settings"].get("format") for row in rows] == [None] * 7 + [2] * 5
    assert rows[-1]["settings"]["config"]["rope_parameters"]["rope_theta"] == 10000
    model = AutoModelForCausalLM.from_pretrained(FORMAT1 / "model")
    for row in rows:
        assert gaps(model, sample_of(row), SamplingParams(temperature=0.8, top_p=0.95)).max() < 1e-3
    # The rows with ids 1 and 4 are alike, but format 1 ignored their chat_template_kwargs.
    assert rows[8]["prompt_ids"] == [*rows[2]["prompt_ids"], 31]
    assert re.search(r"tokenised differently.*prompts.jsonl, line 2\n", done.stderr)


@pytest.mark.slow
def test_replay_tells_the_model_from_one_that_is_a_small_step_away(engine, device, model, tiny_folder):
    if device != "cpu":
        pytest.skip("a GPU's rounding hides so small a step")
    ways = [SamplingParams(n=4, max_tokens=40, seed=0, **more) for more in ({}, {"temperature": 0}, {"top_k": 5})]
    ways.append(SamplingParams(n=4, max_tokens=40, seed=0, repetition_penalty=1.5, top_logprobs=2, stop_token_ids=[9]))

    def draw_rows():
        return [[asdict(sample) for sample in engine.generate(PROMPTS, params)] for params in ways]

    same = draw_rows()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 1e-4 * torch.randn_like(parameter)
    engine.update_weights(model)
    stepped = draw_rows()

    async def differences():
        served = await start_engine(EngineOptions.parse(model=str(tiny_folder), device="cpu"))
        try:
            status = await served.call(GetStatus())
            cases = zip(ways * 2, same + stepped, strict=True)
            return [await replay_difference(served, status, params, rows) for params, rows in cases]
        finally:
            await served.close()

    assert [found is not None for found in asyncio.run(differences())] == [False] * 4 + [True] * 4


@pytest.mark.slow
def test_a_parquet_file_of_chats_gives_a_parquet_file_of_samples(tmp_path):
    folder = word_model_folder(tmp_path / "model")
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 3}}}
    plain = [{"role": "user", "content": "w9 7"}]
    called = [*plain, {"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "7"}]
    tools = [{"type": "function", "function": {"name": "add"}}]
    rows = [
        {"prompt": plain, "chat_template_kwargs": {"enable_thinking": False}},
        {"prompt": called, "tools": tools},
        {"prompt": plain},
    ]
    given = pandas.DataFrame(rows).assign(when=pandas.Timestamp("2025-01-02 03:04:05"))
    given.to_parquet(tmp_path / "p.parquet")
    (tmp_path / "judge.py").write_text("def turns(row):\n    return len(row['prompt'])\n")
    flags = ["--max-tokens", 4, "--reward", tmp_path / "judge.py:turns", "--pass-threshold", 2]
    done = run_rollout("generate", folder, tmp_path / "p.parquet", "-o", tmp_path / "s.parquet", *flags)
    assert "has 3 samples" in done.stdout and "mean reward 1.6667\npass@1      0.3333" in done.stdout, done.stderr
    samples = pandas.read_parquet(tmp_path / "s.parquet")
    render = AutoTokenizer.from_pretrained(folder).apply_chat_template
    for row, ids in zip(rows, samples["prompt_ids"], strict=True):
        settings = {"add_generation_prompt": True, "return_dict": False} | row.get("chat_template_kwargs", {})
        assert list(ids) == render(row["prompt"], row.get("tools"), **settings)
    assert samples["when"].equals(given["when"])


def test_paths_that_cannot_work_are_refused_before_the_model_is_looked_for(tmp_path):
    prompts = jsonl(tmp_path / "p", ["a"])
    os.link(prompts, tmp_path / "same")
    os.mkfifo(tmp_path / "pipe")
    for source, output, problem in [
        ("p", "same", "prompts itself"),
        ("pipe", "s", "ordinary file"),
        ("p", "s.csv", "format that cannot be written"),
        ("absent", "s", "absent: No such file"),
    ]:
        with pytest.raises(RolloutError, match=problem):
            app(["generate", "no-model", str(tmp_path / source), "-o", str(tmp_path / output)], standalone_mode=False)
    assert prompts.read_text() == '"a"\n' and not (tmp_path / "s").exists()
