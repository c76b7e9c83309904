"""The manual's code, run as it is printed but on a tiny model and a server of our own, and its links."""

import json
import os
import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import peft
import pytest
import torch
from support import PROMPTS, ROOT, SMOL, assert_serves, saved, serving
from support.families import build
from transformers import AutoTokenizer

import rollout
from trainer_bridge import RolloutClient
from trainer_bridge.batches import padded, token_logprobs

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Their code needs a trainer, or a model that calls tools.
TESTED_ELSEWHERE = ("trl.md", "tool-calls.md", "agents.md")


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_source_path_exists(page):
    paths = re.findall(r"`((?:rollout|trainer_bridge|tests|benchmarks|examples)/[\w/]*(?:\.\w+|/))`", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def policy():
    return build("qwen3_moe", vocab_size=49152, moe_intermediate_size=24)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = saved(policy(), tmp_path_factory.mktemp("policy"))
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def url(folder):
    with serving(folder, "--device", "cpu", "--max-model-len", 128, "--served-model-name", "policy") as server:
        yield server.url


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page.name for page in PAGES[1:] if blocks(page) and page.name not in TESTED_ELSEWHERE]
)
def test_a_pages_python_runs(page, folder, url):
    model, config = policy(), peft.LoraConfig(target_modules=["q_proj"])
    params, prompts = rollout.SamplingParams(n=2, max_tokens=4, seed=0), [[5, 6, 7], [8, 9]]
    with RolloutClient(url) as client:
        names = {name: getattr(rollout, name) for name in rollout.__all__} | {"rollout": rollout, "peft": peft}
        names |= {"RolloutClient": RolloutClient, "client": client, "engine": client, "url": url, "folder": folder}
        names |= {"model": model, "peft_model": peft.get_peft_model(policy(), config), "lora_config": config}
        names |= {"name": "model.norm.weight", "tensor": model.model.norm.weight, "tensors": model.named_parameters()}
        names |= {"params": params, "prompt": prompts[0], "prompts": prompts, "new_prompts": prompts}
        names |= {"samples": client.generate(prompts, params), "advantages": torch.ones(4), "tools": None}
        names |= {"tokenizer": AutoTokenizer.from_pretrained(folder), "messages": [{"role": "user", "content": "Hi"}]}
        names |= {"torch": torch, "reference_model": policy(), "teacher_folder": folder}
        for code in blocks(page):
            code = re.sub(r"http://[\d.]+:30000", url, code)
            exec(code.replace(SMOL, str(folder)), names)
        assert_serves(client, model, params, prompts)


def recipe(page, marker, **given):
    """Runs the block of a page that has `marker` in it, and returns its names."""
    (code,) = [code for code in blocks(page) if marker in code]
    names = {name: getattr(rollout, name) for name in rollout.__all__} | {"torch": torch} | given
    exec(code, names)
    return names


def test_both_ways_to_the_kl_term_agree(client, model, other):
    params = rollout.SamplingParams(n=2, max_tokens=9, temperature=0.8, seed=0)
    on_engine = recipe("scoring.md", "kl_to_reference", client=client, model=other, params=params, prompts=PROMPTS)
    client.update_weights(other)
    samples = client.generate(PROMPTS, params)
    kl = on_engine["kl_to_reference"](samples)
    client.drop_policy("reference")

    given = {"model": other, "reference_model": model, "token_logprobs": token_logprobs, "batch": padded(samples)}
    in_trainer = recipe("custom-loops.md", "reference_model", **given, params=params, loss=0)
    assert kl.requires_grad and kl > 0.1 and kl.item() == pytest.approx(in_trainer["kl"].item(), rel=1e-3)


def test_the_distillation_recipes_bring_the_student_nearer_to_the_teacher(engine, client, model, other):
    engine.update_weights(other)
    given = {"client": client, "model": model, "prompts": PROMPTS, "teacher_folder": None}
    given |= {"params": rollout.SamplingParams(n=16, max_tokens=8, seed=0), "Engine": lambda _: nullcontext(engine)}
    names = recipe("scoring.md", "distillation_step", **given)
    names["optimizer"].param_groups[0]["lr"] = 5e-3
    reverse_kl = [names["distillation_step"](engine) for _ in range(25)]
    assert reverse_kl[-1] < 0.7 * reverse_kl[0]

    samples = client.generate(PROMPTS, given["params"])
    assert recipe("scoring.md", "top_k_loss", **names)["top_k_loss"](engine, samples) > 0.1
    assert abs(recipe("scoring.md", "top_k_loss", **names | {"model": other})["top_k_loss"](engine, samples)) < 1e-4


@pytest.mark.slow
def test_the_shell_samples_that_need_one_host_run(folder, url, tmp_path):
    def run(script):
        environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        script = script.replace(SMOL, str(folder)).replace("localhost:30000", url)
        return subprocess.check_output(["sh", "-ec", script], cwd=tmp_path, env=environment)

    assert len(json.loads(run(blocks("http.md", "sh")[0].partition("\n")[2]))["samples"]) == 2
    run(blocks("commands.md", "sh")[0])
    assert len((tmp_path / "samples.jsonl").read_text().splitlines()) == 4
    printed = run(blocks("commands.md", "sh")[1]).decode()
    rows = map(json.loads, (tmp_path / "samples.jsonl").read_text().splitlines())
    assert f"pass@1      {sum('7' in row['text'] for row in rows) / 4:.4f}" in printed
    assert "4 were there already" in printed


@pytest.mark.trl
@pytest.mark.parametrize("code", blocks("trl.md"), ids=["attach", "rollout_func"])
def test_the_trl_samples_train(code, folder, tmp_path):
    import trl
    from datasets import Dataset
    from support.trl_trainers import PLAIN

    sizes = {"max_steps": 1, "per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 4}
    config = trl.GRPOConfig(str(tmp_path), **PLAIN | sizes)
    names = {"GRPOTrainer": trl.GRPOTrainer, "GRPOConfig": lambda _: config, "config": config, "model": str(folder)}
    names["reward_funcs"] = lambda completions, **_: [float(len(text)) for text in completions]
    names["dataset"] = Dataset.from_list([{"prompt": "Two and two make"}])
    exec(code if "train()" in code else code + "trainer.train()", names)
    assert names["trainer"].state.global_step == 1
