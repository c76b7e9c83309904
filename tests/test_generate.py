"""`rollout generate` and `rollout doctor`, as processes. The files' own rules are also tested without an engine."""

import asyncio
import json
import os
import re
import signal
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROLLOUT, bits, gaps, running, saved, tiny_model, wait_until
from test_commands import ROOT
from tqdm import tqdm
from word_models import word_model_folder, word_tokenizer

from rollout import InvalidRequest, RolloutError, Sample, SampleDelta, SamplingParams
from rollout.cli import generate
from rollout.cli.main import app
from rollout.cli.sample_files import Output, read_prompts
from rollout.protocol.commands import Progress, Started

SAMPLE = Sample(request_id="", prompt_index=0, prompt_ids=[3], seed=1, text='é\n"', finish_reason="stop")
SCALARS = st.none() | st.integers() | st.floats() | st.text(st.characters(exclude_categories=()), max_size=4)


def run(*arguments, **settings):
    return subprocess.run([*ROLLOUT, *map(str, arguments)], capture_output=True, text=True, **settings)


def jsonl(path, values):
    path.write_text("".join(json.dumps(value) + "\n" for value in values))
    return path


def rows_of(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def complete(prompts, path, **settings):
    """What a run does to its files, with every sample the same."""
    with path.open("a+b") as file:
        output = Output(file)
        output.settings = {"n": 2} | settings
        written = output.resume(read_prompts(prompts, None), 2)
        lines = [output.line(entry, sibling, SAMPLE) for entry in read_prompts(prompts, None) for sibling in (0, 1)]
        output.write(lines[written:], [])
    return path.read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_files_are_read_as_people_save_them(tmp_path, encoding, end):
    lines = [
        '{"prompt": "a\u2028é", "score": NaN}',
        "",
        "  ",
        '"b"',
        "\ufeff[1, 2]",
        '{"messages": [{"role": "user"}]}',
    ]
    (path := tmp_path / "p").write_bytes(end.join(lines).encode(encoding))
    entries = list(read_prompts(path, None))
    assert [entry.prompt for entry in entries] == ["a\u2028é", "b", [1, 2], [{"role": "user"}]]
    assert [(entry.number, entry.place[-6:]) for entry in entries[1:3]] == [(1, "line 4"), (2, "line 5")]


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b'{"prompt": "a",', "not JSON"),
        (b'"\xe9"', "not valid utf-8"),
        (b'{"question": "a"}', "question.*--prompt-key"),
        (b'{"prompt": "a", "messages": [{}]}', "needs one field"),
        (b'{"prompt": 7}', "must be a string"),
        (b'""', "must be a string"),
        pytest.param(b"[" * 100_000, "recursion", id="deep"),
    ],
)
def test_a_bad_line_is_reported_by_its_number(tmp_path, line, problem):
    (path := tmp_path / "p").write_bytes(b'"fine"\n\n' + line + b'\n"fine"\n')
    with pytest.raises(InvalidRequest, match=f"line 3: .*{problem}"):
        list(read_prompts(path, None))


@given(st.dictionaries(st.sampled_from(["id", "text", "input_text", "seed", "settings"]), SCALARS), st.data())
def test_a_file_cut_at_any_byte_resumes_to_the_same_bytes(tmp_path_factory, extra, data):
    folder = tmp_path_factory.mktemp("cut")
    prompts, path = jsonl(folder / "p", [extra | {"prompt": "a"}, "b"]), folder / "s"
    whole = complete(prompts, path)
    path.write_bytes(whole[: data.draw(st.integers(0, len(whole)))])
    assert complete(prompts, path) == whole
    row, given = rows_of(path)[0], rows_of(prompts)[0]
    kept = [value for name, value in row.items() if name in ("id", "prompt") or name.startswith("input_")]
    assert repr(kept) == repr(list(given.values())) and (row["text"], row["seed"]) == (SAMPLE.text, SAMPLE.seed)


def test_other_output_is_refused_and_left_as_it_is(tmp_path):
    prompts, path = jsonl(tmp_path / "p", ["a", "b"]), tmp_path / "s"
    ours = complete(prompts, path, seed=0)
    for content, source, seed, problem in [
        (b"notes", prompts, 0, "not written by"),
        (ours + b"notes", prompts, 0, "something else at line 5"),
        (ours[:-9] + b"\n", prompts, 0, "damaged at line 4"),
        (ours[:-9], prompts, 1, "seed was 0 and is 1"),
        (ours, jsonl(tmp_path / "changed", ["a", "c"]), 0, "other prompts, from its line 3"),
        (ours, jsonl(tmp_path / "fewer", ["a"]), 0, "other prompts, from its line 3"),
        (ours + ours, prompts, 0, "line 5"),
    ]:
        path.write_bytes(content)
        with pytest.raises(InvalidRequest, match=problem):
            complete(source, path, seed=seed)
        assert path.read_bytes() == content
    path.write_bytes(ours)
    assert complete(jsonl(prompts, ["a", "b", "c"]), path, seed=0).startswith(ours) and len(rows_of(path)) == 6
    with path.open("a+b") as file:
        Output(file)
        with pytest.raises(InvalidRequest, match="Another run"):
            complete(prompts, path, seed=0)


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

    monkeypatch.setattr(generate, "_HELD_SAMPLES", 100)
    engine, entries = Engine(), read_prompts(jsonl(tmp_path / "p", [[3]] * 500), None)
    with (tmp_path / "s").open("a+b") as file:
        run = generate._Run(engine, None, SamplingParams(), False, Output(file))
        asyncio.run(run.sample_all(entries, 8, tqdm(disable=True)))
    assert 16 <= engine.most <= 18 and 100 < engine.ahead < 120
    assert [row["prompt_index"] for row in rows_of(tmp_path / "s")] == list(range(500))


@pytest.mark.slow
def test_a_run_goes_on_in_mid_line_with_the_samples_of_one_call(engine, device, tiny_folder, tmp_path):
    ids = [[3 + i] * (1 + i) for i in range(40)]
    prompts, path = jsonl(tmp_path / "p", [{"id": i, "q": each} for i, each in enumerate(ids)]), tmp_path / "s"
    command = ["generate", tiny_folder, prompts, "-o", path, "--prompt-key", "q", "-n", 3, "--max-tokens", 30]
    command += ["--seed", 5, "--prompt-logprobs", "--max-running", 8, "--device", device, "--deterministic"]
    assert "has 120 samples" in run(*command).stdout
    expected = engine.generate(ids, SamplingParams(n=3, max_tokens=30, seed=5))
    assert [(row["token_ids"], row["logprobs"]) for row in rows_of(path)] == bits(expected)
    assert [(row["id"], row["sibling"]) for row in rows_of(path)] == [divmod(i, 3) for i in range(120)]
    whole = path.read_bytes()
    path.write_bytes(b"".join(whole.splitlines(keepends=True)[:11])[:-20])
    assert "10 were there already" in run(*command).stdout and path.read_bytes() == whole


@pytest.mark.slow
def test_a_run_that_is_stopped_in_any_way_ends_as_an_uninterrupted_one(tiny_folder, tmp_path):
    prompts, path = jsonl(tmp_path / "p", [[3 + i % 200, 5] for i in range(400)]), tmp_path / "s"
    command = ["generate", tiny_folder, prompts, "-n", 2, "--max-tokens", 200, "--max-running", 8, "--device", "cpu"]
    assert run(*command, "-o", tmp_path / "whole", "--dp-size", 2).returncode == 0
    path.touch()

    def heed_ctrl_c():  # which the children of a shell's background job ignore
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    for fate in (signal.SIGINT, signal.SIGKILL):
        before = path.stat().st_size
        with running(*ROLLOUT, *command, "-o", path, stderr=subprocess.PIPE, preexec_fn=heed_ctrl_c) as process:
            wait_until(lambda before=before: path.stat().st_size > before + 50_000, 200)
            process.send_signal(signal.SIGSTOP)
            assert "Another run" in run(*command, "-o", path).stderr
            process.send_signal(fate)
            process.send_signal(signal.SIGCONT)
            assert "Traceback" not in process.communicate(timeout=60)[1] and process.returncode
    assert run(*command, "-o", path).returncode == 0 and path.read_bytes() == (tmp_path / "whole").read_bytes()
    command[1] = saved(tiny_model(seed=1), tmp_path / "other")
    assert "other settings: weights was" in run(*command, "-o", path).stderr


@pytest.mark.slow
def test_text_and_chat_are_tokenised_and_checked_before_any_work(tmp_path):
    folder, path, tokenizer = word_model_folder(tmp_path / "model"), tmp_path / "s", word_tokenizer(16)
    chat, tools = [{"role": "user", "content": "w9 7"}], [{"type": "function", "function": {"name": "add"}}]
    lines = ["w9 7", {"messages": chat}, {"messages": chat, "tools": tools}, [4] * 300]
    command = ["generate", folder, tmp_path / "p", "-o", path, "--chat", "--max-model-len", 200, "--stop", "w10"]
    jsonl(tmp_path / "p", [*lines, [4, 16]])
    assert "line 5: the prompt must be token ids from 0 to 15" in run(*command).stderr and not path.read_bytes()
    jsonl(tmp_path / "p", lines)
    done = run(*command)
    assert "line 4" in done.stderr and "1 error" in done.stdout
    *rows, too_long = rows_of(path)
    assert too_long["finish_reason"] == "error" and "no room" in too_long["error"]
    for row, offered in zip(rows, [None, None, tools], strict=True):
        expected = tokenizer.apply_chat_template(chat, offered, add_generation_prompt=True, return_dict=False)
        assert row["prompt_ids"] == expected and "w10" not in row["text"]
        sample = Sample(request_id="", **{name: row[name] for name in row.keys() & set(Sample.__struct_fields__)})
        assert gaps(tiny_model(vocab_size=16), sample).max() < 1e-3


def test_paths_that_cannot_work_are_refused_before_the_model_is_looked_for(tmp_path):
    prompts = jsonl(tmp_path / "p", ["a"])
    os.link(prompts, tmp_path / "same")
    os.mkfifo(tmp_path / "pipe")
    for source, output, problem in [
        ("p", "same", "prompts itself"),
        ("pipe", "s", "ordinary file"),
        ("absent", "s", "absent: No such file"),
    ]:
        with pytest.raises(RolloutError, match=problem):
            app(["generate", "no-model", str(tmp_path / source), "-o", str(tmp_path / output)], standalone_mode=False)
    assert prompts.read_text() == '"a"\n' and not (tmp_path / "s").exists()


@pytest.mark.slow
@pytest.mark.parametrize("family", [None, "qwen3_moe"])
def test_doctor_passes_without_a_network(family, tmp_path):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    model = [saved(tiny_model(family, **sizes), tmp_path), "--tp-size", 2, "--device", "cpu"] if family else []
    done = run("doctor", *model, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert done.returncode == 0, done.stdout
    assert [line.split()[:2] for line in done.stdout.splitlines()[-3:]] == [
        [t, "ok"] for t in ("ipc", "broadcast", "http")
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "flags", "check", "cause"),
    [
        ({}, ["--device", "cuda:99"], "devices", "needs 100 GPUs"),
        ({"quantization_config": {"bits": 4}}, [], "model", "quantised"),
        ({}, ["--kernels", "flashinfer", "--device", "cpu"], "kernels", "needs a GPU"),
        ({"intermediate_size": 2**30}, [], "memory", "Each rank needs"),
        ({"num_hidden_layers": 3}, [], "engine", "Missing tensors"),
    ],
)
def test_doctor_fails_with_a_cause_and_a_remedy(config, flags, check, cause, model, tmp_path):
    file = saved(model, tmp_path) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    done = run("doctor", tmp_path, *flags)
    failure, remedy = done.stdout.splitlines()[-2:]
    assert done.returncode == 1 and failure.split()[:2] == [check, "FAILED"] and cause in failure and "Remedy" in remedy


def test_the_messages_in_the_troubleshooting_page_are_the_products():
    source = "".join(file.read_text() for name in ("rollout", "trainer_bridge") for file in (ROOT / name).rglob("*.py"))
    symptoms = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    quoted = [part for symptom in symptoms for text in re.findall("`(.*?)`", symptom) for part in text.split(" … ")]
    assert len(quoted) > 30 and not [part for part in quoted if part not in source]
