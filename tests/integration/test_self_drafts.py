"""A model that drafts for itself on a part of its KV."""

import random

import pytest
import torch
from support import VOCAB, gaps, saved, tiny_model
from support.families import DENSE, build
from support.one_rank import runner_here

from rollout import Engine, SamplingParams
from rollout.kernels.batch import PAGE_TOKENS
from rollout.kernels.cpu.ngrams import NgramTable
from rollout.protocol.worker import Request
from rollout.scheduler.scheduler import Scheduler
from rollout.scheduler.speculation import Drafter, Proposal

LONG = {"max_position_embeddings": 1024}
MODELS = {
    "plain": tiny_model,
    "dynamic RoPE": lambda: tiny_model("qwen3", **DENSE["qwen3"]),
    "LongRoPE": lambda: build("phi3", sliding_window=None, **LONG),
    "MLA": lambda: build("deepseek_v3", **LONG),
    "windows": lambda: build("gpt_oss", **LONG),
    "recurrent states": lambda: build("qwen3_5_text"),
}


class AlwaysItself(Drafter):
    def may_self_draft(self, positions):
        return True

    def propose(self, sequences, row_tokens, size, contexts, option):
        return Proposal([], 3)


def tokens(length, seed=0):
    return random.Random(seed).choices(range(3, VOCAB), k=length)


def run(runner, scheduler, prompts, outputs):
    """Returns the samples, and each draft step with its output. Steps overlap as they do in an engine."""
    params = SamplingParams(max_tokens=len(outputs[0]) + 12)
    scheduler.add([Request(i, prompts[i], params, [i], [outputs[i]], set(), False) for i in range(len(prompts))])
    samples = {}
    draft_steps = []
    while scheduler.has_work or scheduler.pending_steps:
        has_pending_step = scheduler.pending_steps
        if step := scheduler.plan():
            runner.launch(step)
        if has_pending_step:
            output = runner.collect()
            step, report = scheduler.accept(output, 0, 0.01)
            samples |= {delta.index: (delta.token_ids, delta.logprobs) for delta in report.deltas}
            if step.is_draft:
                draft_steps.append((step, output))
    return samples, draft_steps


@torch.no_grad()
def draft_logprobs(model, ids, first_skipped, num_skipped):
    """Returns transformers' logprobs after `ids`, where only the last token is blind to the skipped pages."""
    ids = torch.tensor([ids])
    cache = model(ids[:, :-1], use_cache=True).past_key_values
    mask = torch.ones_like(ids)
    mask[0, first_skipped * PAGE_TOKENS : (first_skipped + num_skipped) * PAGE_TOKENS] = 0
    position = torch.tensor([[ids.shape[1] - 1]])
    return (
        model(ids[:, -1:], attention_mask=mask, position_ids=position, past_key_values=cache)
        .logits[0, 0]
        .log_softmax(0)
    )


@pytest.mark.parametrize("kind", MODELS)
def test_drafts_skip_the_pages_that_they_should_and_change_no_sample(kind, tmp_path):
    model = MODELS[kind]()
    model.config.save_pretrained(tmp_path)
    runner, limits = runner_here(tmp_path, model.state_dict(), "auto", kv_cache_tokens=8192, max_running=16)
    prompts = [tokens(40), tokens(300), tokens(5)]
    outputs = [tokens(275, seed) for seed in (1, 2, 3)]
    prompts[0] += tokens(160, 4)
    plain, _ = run(runner, Scheduler(limits), prompts, outputs)
    drafted, draft_steps = run(runner, Scheduler(limits, AlwaysItself(NgramTable(), 16)), prompts, outputs)
    assert drafted == plain

    step, output = draft_steps[0]
    assert sorted(step.skipped_pages[:, 1] > 0) == [False, True, True]
    for row, position in enumerate(step.positions.tolist()):
        index = step.slots[row]
        ids = (prompts[index] + outputs[index] + plain[index][0])[: position + 1]
        expected = draft_logprobs(model, ids, *step.skipped_pages[row])[output.tokens[row]]
        assert output.logprobs[row] == pytest.approx(expected.item(), abs=1e-3)


@pytest.mark.parametrize("tp_size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_an_engine_drafts_for_itself_on_long_contexts(tmp_path, device, tp_size):
    if device == "cuda" and torch.cuda.device_count() < tp_size:
        pytest.skip("needs a GPU for each rank")
    model = tiny_model()
    prompts = [tokens(3000 + 100 * seed, seed) for seed in range(4)]
    params = SamplingParams(max_tokens=60, seed=0, ignore_eos=True, top_logprobs=2)
    with Engine(saved(model, tmp_path), device=device, tp_size=tp_size) as engine:
        samples = engine.generate(prompts, params)
        assert engine.status().self_drafted_tokens > 0
    assert max(gaps(model, sample, params).max() for sample in samples) < 1e-3
