"""compute_dtype="bfloat16" on CPU. The yardstick of its error is that of transformers in bfloat16."""

import pytest
import torch
from msgspec.structs import replace
from support import PROMPTS, SMOL, VOCAB, bits, gaps, saved, tiny_model, true_distributions
from support.adapters import adapted
from support.families import build
from transformers import AutoModelForCausalLM

from rollout import Engine, InvalidRequest, SamplingParams, StartupError
from trainer_bridge import RolloutClient

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TEXT = [(11 * index**2 + 5) % VOCAB for index in range(150)]
PARAMS = SamplingParams(n=5, max_tokens=41, seed=0, ignore_eos=True)


def rounded(model):
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    return model


def error_ratio(exact, narrow, samples, statistic):
    """Returns our error over that of transformers in bfloat16, on the same tokens."""
    ours = torch.cat([gaps(exact, sample) for sample in samples])
    theirs = []
    for sample in samples:
        errors = true_distributions(narrow, sample) - true_distributions(exact, sample)
        theirs.append(errors[range(len(errors)), sample.token_ids].abs())
    return statistic(ours) / statistic(torch.cat(theirs))


@pytest.mark.parametrize(
    ("family", "tp_size"),
    [
        ("deepseek_v3", 1),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [("gpt_oss", 1), ("qwen3_5_moe_text", 2)]),
        *(pytest.param(family, 1, marks=pytest.mark.slow) for family in ("gemma4_text", "gpt2")),
    ],
)
def test_a_family_is_closer_to_float32_than_transformers_is_and_ignores_the_batch(family, tp_size, tmp_path):
    exact = rounded(build(family))
    settings = {"dtype": torch.bfloat16, "attn_implementation": "eager", "experts_implementation": "eager"}
    narrow = AutoModelForCausalLM.from_pretrained(saved(exact, tmp_path), **settings)
    with Engine(tmp_path, device="cpu", compute_dtype="bfloat16", tp_size=tp_size, kv_cache_tokens=640) as engine:
        samples = engine.generate([TEXT[:75], TEXT[20:81], TEXT[80:144]], PARAMS)
        assert engine.status().preemptions
        assert 0.05 < error_ratio(exact, narrow, samples, torch.median) < 0.8  # a router's near ties spoil the mean
        if engine.status().implementation != "transformers":
            for sample in samples[::-5]:
                engine.flush_cache()
                alone = engine.generate([sample.prompt_ids], replace(PARAMS, n=1, seed=sample.seed))
                assert bits(alone) == bits([sample])
                assert engine.score([sample])[0].logprobs == sample.logprobs


@pytest.mark.slow
def test_a_real_model_has_under_half_the_error_of_transformers():
    dtypes = (torch.float32, torch.bfloat16)
    exact, narrow = (AutoModelForCausalLM.from_pretrained(SMOL, dtype=dtype) for dtype in dtypes)
    with Engine(SMOL, device="cpu", compute_dtype="bfloat16") as engine:
        samples = engine.generate([[{"role": "user", "content": "Explain the tides."}]], PARAMS)
    assert error_ratio(exact, narrow, samples, torch.mean) < 0.5


def test_launch_rounds_a_float32_trainer_on_request_and_keeps_its_adapter_apart():
    model = tiny_model()
    with RolloutClient.launch(model, compute_dtype=torch.bfloat16) as client:
        assert (client.status().dtype, client.status().compute_dtype) == ("bfloat16", "bfloat16")
        base = rounded(tiny_model())
        assert max(gaps(base, sample).max() for sample in client.generate(PROMPTS, PARAMS)) < 0.05
        trainer = adapted(rounded(tiny_model()))
        client.update_weights(trainer)
        samples = client.generate(PROMPTS, PARAMS)
        assert max(gaps(trainer, sample).max() for sample in samples) < 0.05
        assert max(gaps(base, sample).max() for sample in samples) > 0.2


def test_it_is_off_by_default(engine, device):
    assert engine.status().compute_dtype == ("float32" if device == "cpu" else engine.status().dtype)


def test_what_cannot_compute_in_bfloat16_is_refused(tiny_folder):
    with pytest.raises(InvalidRequest, match="dtype cannot be float32"):
        Engine(tiny_folder, compute_dtype="bfloat16", dtype="float32")
    with pytest.raises(StartupError, match="kernels='reference' needs a GPU, or compute_dtype='float32'"):
        Engine(tiny_folder, device="cpu", compute_dtype="bfloat16", kernels="reference")
