"""Models that run through transformers' code on samples' own caches, against their plain forward pass."""

from functools import partial

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from support import VOCAB, assert_serves, gaps, saved, true_distributions
from support.adapters import adapted
from support.general_models import MODELS, build, chosen_experts
from support.score_checks import check_group_is_scored
from transformers import AutoConfig, AutoModelForCausalLM

from rollout import Engine, SamplingParams, StartupError
from rollout.models.hf_backend.trace import Batching
from rollout.models.registry import read_config
from rollout.models.sharding import shard_of, usable_tp_sizes
from rollout.sync.checkpoint.skeleton import build_language_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TEXT = np.random.RandomState(0).randint(3, VOCAB, 600).tolist()
BRIEF = SamplingParams(n=3, max_tokens=4, seed=0, ignore_eos=True)
SMALL_CACHE = {"max_model_len": 128, "kv_cache_tokens": 512, "staging": False}  # a GPU would add staging pages


def check(engine, model, params, prompts):
    has_routes = bool(engine.status().mixture_layers)
    assert has_routes == any(name.endswith(".experts") for name, _ in model.named_modules())
    samples = assert_serves(engine, model, replace(params, return_routed_experts=has_routes), prompts)
    for sample in samples if has_routes else ():
        np.testing.assert_array_equal(np.sort(sample.routed_experts.numpy()), chosen_experts(model, sample))
    return samples


def check_groups_and_turns(engine, model):
    prompts = [TEXT[:1], TEXT[:45], TEXT[50:87]]  # the last two are beyond every window and chunk size
    samples = check(engine, model, BRIEF, prompts)
    assert engine.status().computed_tokens < 2 * sum(map(len, prompts)), "a group's prompt is computed once"

    history = samples[-1].prompt_ids + samples[-1].token_ids
    before = engine.status().computed_tokens
    check(engine, model, replace(BRIEF, n=1), [history + TEXT[100:123]])
    assert engine.status().computed_tokens - before < len(history)


def check_prompt_logprobs(engine, model):
    prompt = TEXT[130:250]
    (sample,) = engine.generate([prompt], replace(BRIEF, n=1, prompt_logprobs=True))
    with torch.no_grad():
        truth = model(torch.tensor([prompt])).logits[0].log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]
    torch.testing.assert_close(torch.tensor(sample.prompt_logprobs[1:]), truth, atol=1e-3, rtol=0)


def check_preemption(engine, model):
    before = engine.status().preemptions
    prompts = [TEXT[start : start + 92] for start in range(200, 500, 60)]  # each needs a fourth page after four tokens
    check(engine, model, replace(BRIEF, n=1, max_tokens=8), prompts)
    assert engine.status().preemptions > before


def check_syncs(engine, family, **changes):
    model = build(family, seed=1, **changes)
    assert engine.update_weights(model).verified
    check(engine, model, BRIEF, [TEXT[:45]])
    engine.sleep()
    engine.wake()
    # Mamba's code multiplies by `dt_proj.weight` itself, past any adapter, and PEFT refuses its `out_proj`.
    linears = [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]
    targets = [name for name in linears if not name.endswith(("dt_proj", "out_proj", "lm_head"))]
    engine.update_weights(trainer := adapted(model, target_modules=targets))
    assert_serves(engine, trainer, BRIEF, [TEXT[:45]])


EACH_FAMILY = [pytest.param(family, marks=[] if family == "nemotron_h" else [pytest.mark.slow]) for family in MODELS]


@pytest.mark.parametrize("family", EACH_FAMILY)
def test_each_model_matches_on_every_path(family, device, tmp_path):
    model = build(family)
    with Engine(saved(model, tmp_path), device=device, **SMALL_CACHE) as engine:
        assert engine.status().implementation == "transformers"
        check_groups_and_turns(engine, model)
        check_prompt_logprobs(engine, model)
        check_group_is_scored(engine, model, TEXT)
        check_preemption(engine, model)
        check_syncs(engine, family)


@pytest.mark.cuda
@pytest.mark.parametrize("family", EACH_FAMILY)
def test_bfloat16_is_as_close_as_in_transformers(family, tmp_path):
    folder = saved(build(family).bfloat16(), tmp_path)
    with Engine(folder, device="cuda", **SMALL_CACHE) as engine:
        samples = engine.generate([TEXT[:1], TEXT[:45], TEXT[50:87]], replace(BRIEF, max_tokens=8))
    load = partial(AutoModelForCausalLM.from_pretrained, folder, experts_implementation="eager")
    exact, rounded = load(dtype=torch.float32), load(dtype=torch.bfloat16)
    ours = torch.cat([gaps(exact, sample) for sample in samples])
    theirs = torch.cat([true_distributions(exact, sample) - true_distributions(rounded, sample) for sample in samples])
    assert ours.median() < 3 * theirs.abs().median()  # not the mean, since rounding may tip a choice of experts


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [("glm_moe_dsa", {}), ("llama4_text", {}), ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2})],
)
def test_two_ranks_follow_the_models_own_plan(family, changes, tmp_path):
    changes = changes | {"intermediate_size": 40}
    model = build(family, **changes)
    with Engine(saved(model, tmp_path), device="cpu", tp_size=2, **SMALL_CACHE) as engine:
        check_groups_and_turns(engine, model)
        check_syncs(engine, family, **changes)


def config_of(folder, family, **changes):
    build(family, **changes).config.save_pretrained(folder)
    return read_config(folder, trust_remote_code=False)


@pytest.mark.parametrize(
    ("family", "changes", "batching", "paged_layers"),
    [
        ("olmo2", {}, Batching.PACKED, 2),
        ("falcon_h1", {}, Batching.ANY_LENGTH, 2),
        ("jamba", {}, Batching.ANY_LENGTH, 1),
        ("bloom", {}, Batching.SAME_LENGTH, 0),
        # Its queries are scaled by the cache's length, which shows only far beyond the check's sequences.
        ("llama4_text", {"no_rope_layers": [0, 0], "floor_scale": 2048}, Batching.SAME_LENGTH, 2),
        # Its cache counts a padding token as a position, and its plain forward pass does not.
        ("roberta", {"is_decoder": True, "pad_token_id": 0}, Batching.RECOMPUTE, 0),
    ],
)
def test_the_check_takes_the_fastest_way_that_is_right(family, changes, batching, paged_layers, tmp_path):
    config = config_of(tmp_path, family, **changes)
    assert (config.trace(1).strategy.batching, len(config.layers)) == (batching, paged_layers)


def test_the_context_ends_where_the_table_of_positions_does(tmp_path):
    config = config_of(tmp_path, "roberta", is_decoder=True, pad_token_id=1, max_position_embeddings=66)
    assert config.max_positions == 64


def test_large_weights_get_no_memory_while_the_model_is_built():
    config = AutoConfig.for_model("llama4_text", num_hidden_layers=1, num_local_experts=1 << 16)  # 33 TB of experts
    assert build_language_model(config).model.layers[0].feed_forward.experts.gate_up_proj.is_meta


def test_ranks_that_cannot_split_a_model_are_told_to_use_replicas(tmp_path):
    with pytest.raises(StartupError, match=r"no base_model_tp_plan.*dp_size"):
        shard_of(config_of(tmp_path, "mamba"), 0, 2)
    config = config_of(tmp_path, "llama", hidden_act="gelu", intermediate_size=40)
    assert usable_tp_sizes(config) == [1, 2]  # it has two KV heads


OWN_MODEL = """
from transformers import Olmo2ForCausalLM

class Own(Olmo2ForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        {setup}

    def forward(self, input_ids, position_ids=None, logits_to_keep=0, **settings):
        {before}
        return super().forward(input_ids, position_ids=position_ids, logits_to_keep=logits_to_keep, **settings)
"""


def with_own_code(folder, setup="", before=""):
    config = build("olmo2", intermediate_size=40).config
    config.auto_map = {"AutoModelForCausalLM": "own.Own"}
    config.save_pretrained(folder)
    (folder / "own.py").write_text(OWN_MODEL.format(setup=setup, before=before))
    return read_config(folder, trust_remote_code=True)


@pytest.mark.parametrize(
    ("before", "batching"),
    [
        ("position_ids = None", Batching.SAME_LENGTH),
        ("input_ids = input_ids.cummax(1).values", Batching.RECOMPUTE),
    ],
)
def test_own_code_that_would_mix_samples_gets_a_slower_way(before, batching, tmp_path):
    assert with_own_code(tmp_path, before=before).trace(1).strategy.batching is batching


@pytest.mark.parametrize(
    ("before", "cause"),
    [("input_ids = input_ids.roll(-1, 1)", "is not causal"), ("self.model.norm.weight.mul_(1)", "changes model.norm")],
)
def test_own_code_that_no_way_runs_right_is_refused(before, cause, tmp_path):
    with pytest.raises(StartupError, match=cause):
        with_own_code(tmp_path, before=before)


def test_a_plan_that_would_give_other_results_is_refused(tmp_path):
    # With this hook the MLP has a norm over all of its units, of which a rank has only half.
    hook = "lambda _, inputs: inputs[0] - inputs[0].mean(-1, keepdim=True)"
    config = with_own_code(tmp_path, setup=f"self.model.layers[1].mlp.down_proj.register_forward_pre_hook({hook})")
    with pytest.raises(StartupError, match=r"another input to model.layers.1.mlp.down_proj.*dp_size"):
        shard_of(config, 0, 2)
