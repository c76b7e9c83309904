"""Outputs and the HTTP interface, against recordings. A change that should not alter them must pass this as it is.

After a change that is meant to alter them, run this file with `RECORD_GOLDEN=1` and `-m "not cuda"` to record them.
"""

import hashlib
import json
import os
import zlib

import numba
import numpy as np
import peft
import pytest
import requests
import torch
from support import PROMPTS, ROOT, saved, tiny_model
from support.families import DENSE, FAMILIES

import rollout
import trainer_bridge
from rollout import Engine, SamplingParams
from rollout.kernels.cpu.target import FEATURES

GOLDEN = ROOT / "tests/golden"
RECORDED = ("mixtral", "qwen2_moe", "qwen3_moe", "deepseek_v3", "phi3", "gpt2")
CONFIGS = DENSE | {family: FAMILIES[family] for family in RECORDED}
PARAMS = [
    SamplingParams(n=2, max_tokens=8, seed=1, ignore_eos=True),
    SamplingParams(max_tokens=8, seed=2, ignore_eos=True, temperature=0.7, top_k=40, top_p=0.9, repetition_penalty=1.3),
    SamplingParams(max_tokens=40, temperature=0, ignore_eos=True),
]
# The last bits follow the processor's vector width and the libraries' exp and cos.
PLATFORM = hashlib.sha256(f"{FEATURES} {torch.__version__} {numba.__version__}".encode()).hexdigest()[:16]


def recorded(name, value):
    """Returns the recording of this name, which is first replaced by `value` if that was asked for."""
    file = GOLDEN / f"{name}.json"
    if os.environ.get("RECORD_GOLDEN"):
        file.write_text(json.dumps(value, sort_keys=True, separators=(",", ":")) + "\n")
    return json.loads(file.read_text())


def with_fixed_weights(model, seed):
    """numpy's legacy generator gives the same values in every version, which torch's does not promise."""
    for name, tensor in model.state_dict().items():
        values = np.random.RandomState(zlib.crc32(name.encode()) ^ seed).standard_normal(tensor.shape)
        tensor.copy_(torch.from_numpy(0.15 * values + ("norm" in name)))
    return model


def build(family, seed):
    return with_fixed_weights(tiny_model(family, **json.loads(json.dumps(CONFIGS[family]))), seed)


@pytest.mark.slow
@pytest.mark.parametrize("family", CONFIGS)
def test_each_family_gives_the_recorded_tokens_and_logprobs(family, tmp_path):
    adapted = peft.get_peft_model(build(family, 2), peft.LoraConfig(r=3, target_modules=["o_proj", "attn.c_proj"]))
    with Engine(saved(build(family, 0), tmp_path), device="cpu") as engine:
        samples = engine.generate(PROMPTS, PARAMS)
        for model in (build(family, 1), with_fixed_weights(adapted, 2)):
            engine.update_weights(model)
            samples += engine.generate(PROMPTS, PARAMS)
        fingerprint = engine.status().fingerprint
    tokens = [sample.token_ids for sample in samples]
    logprobs = [logprob for sample in samples for logprob in sample.logprobs]
    golden = recorded(
        family, {"platform": PLATFORM, "fingerprint": fingerprint, "tokens": tokens, "logprobs": logprobs}
    )
    assert (tokens, fingerprint) == (golden["tokens"], golden["fingerprint"])
    tolerance = 0 if golden["platform"] == PLATFORM else 1e-4
    assert logprobs == pytest.approx(golden["logprobs"], abs=tolerance, rel=0)


def without_descriptions(value):
    if isinstance(value, dict):
        prose = {"description"} if isinstance(value.get("description"), str) else set()
        return {key: without_descriptions(inner) for key, inner in value.items() if key not in prose}
    return list(map(without_descriptions, value)) if isinstance(value, list) else value


def test_the_openapi_document_is_the_recorded_one(server):
    document = without_descriptions(requests.get(f"{server.url}/openapi.json", timeout=60).json())
    del document["info"]
    assert document == recorded("openapi", document)


def test_the_exports_flags_and_metrics_are_the_recorded_ones(server):
    from typer.main import get_command

    from rollout.cli.main import app

    metrics = requests.get(f"{server.url}/metrics", timeout=60).text.splitlines()
    names = {
        "exports": sorted([*rollout.__all__, *trainer_bridge.__all__]),
        "methods": [name for name in dir(Engine) if not name.startswith("_")],
        "metrics": sorted(line for line in metrics if line.startswith("# TYPE rollout_") and "_created" not in line),
        "flags": {
            name: sorted(flag for each in command.params for flag in (*each.opts, *each.secondary_opts))
            for name, command in get_command(app).commands.items()
        },
    }
    assert names == recorded("names", names)
