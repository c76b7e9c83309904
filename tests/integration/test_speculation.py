"""Draft tokens save steps and change nothing else."""

import math
import random
from array import array
from unittest import mock

import numpy as np
import pytest
from support import PROMPTS

from rollout import Engine, SamplingParams
from rollout.kernels.cpu.ngrams import NgramTable
from rollout.protocol.worker import Request
from rollout.scheduler.sequence import Sequence
from rollout.scheduler.speculation import Drafter, SelfDraftOption
from rollout.scheduler.step_cost import StepSize


@pytest.fixture(scope="module")
def plain(tiny_folder, device):
    with Engine(tiny_folder, device=device, deterministic=True, speculation=False) as engine:
        yield engine


def test_samples_are_those_of_plain_sampling_in_every_field(engine, plain):
    cases = [
        {"temperature": 0},
        {"temperature": 0.2, "top_k": 4, "top_logprobs": 2, "return_sampling_mask": True, "prompt_logprobs": True},
        {"temperature": 0.1, "repetition_penalty": 1.05},
        {"temperature": 0.3, "stop_token_ids": [3, 4, 5]},
        {"temperature": 1},
    ]
    before = engine.status()
    for epoch in range(3):
        for case in cases:
            call = (PROMPTS[:2], SamplingParams(n=2, max_tokens=150, seed=epoch // 2, **case), ["a", "b"])
            assert engine.generate(*call) == plain.generate(*call)
    after = engine.status()
    assert 100 < after.accepted_tokens - before.accepted_tokens < after.drafted_tokens - before.drafted_tokens
    assert plain.status().drafted_tokens == 0


def test_the_table_proposes_from_the_prompt_and_prefers_a_prompts_own_likely_tokens():
    table = NgramTable()
    stem = array("i", range(100, 116))
    table.learn([(1, array("i", [*stem, 1, 2, 3]), array("d", [math.nan] * 19))])
    tokens, chances = table.propose([(1, stem), (2, array("i", [7, 8, 9]))], 4, 0.01)
    assert tokens[0, :3].tolist() == [1, 2, 3] and (chances > 0).sum(1).tolist() == [3, 0]
    for prompt_hash, token, probability in [(1, 4, 0.9), (1, 5, 0.05), (2, 6, 0.9)]:
        table.learn([(prompt_hash, array("i", [*stem, token]), array("d", [math.log(probability)]))])
    assert table.propose([(1, stem), (2, stem)], 1, 0.01)[0].tolist() == [[4], [6]]


class Even:
    """Each draft token is accepted with a chance of 0.7."""

    context = 1

    def learn(self, runs):
        pass

    def propose(self, contexts, depth, min_chance):
        return np.zeros((len(contexts), depth), int), np.tile(0.7 ** np.arange(1, depth + 1), (len(contexts), 1))


def test_a_large_batch_teaches_every_token_once_and_few_in_any_step():
    proposer = mock.Mock(context=1)
    drafter = Drafter(proposer, 256)
    request = Request(0, [1], SamplingParams(), [0] * 256, [[]] * 256, set(), False)
    sequences = [Sequence(request, sibling, array("i", [1]), sibling, 1000) for sibling in range(256)]
    for token in range(300):
        for sequence in sequences:
            sequence.tokens.append(token)
            sequence.logprobs.append(-token)
        drafter.note_tokens(sequences, [])
    assert max(sum(len(logprobs) for _, _, logprobs in call.args[0]) for call in proposer.learn.mock_calls) <= 256
    drafter.note_tokens([], sequences)
    learned = {sibling: [] for sibling in range(256)}
    for call in proposer.learn.mock_calls:
        for sibling, tokens, logprobs in call.args[0]:
            learned[sibling] += zip(tokens[1:], logprobs, strict=True)
    assert all(pairs == [(token, -token) for token in range(300)] for pairs in learned.values())


@pytest.mark.parametrize(("free_rows", "min_fraction"), [(1, 0.99), (6, 0.9), (12, 0.9), (256, 0.85)])
def test_drafts_fill_the_rows_that_cost_nothing(free_rows, min_fraction):
    def rate(rows):
        return sum(0.7 ** (row // 4) for row in range(rows)) / max(free_rows, rows)

    rng = random.Random(0)
    drafter = Drafter(Even(), 256)
    chosen = []
    request = Request(0, [1], SamplingParams(), [0] * 4, [[]] * 4, set(), False)
    sequences = [Sequence(request, sibling, array("i", [1]), 0, 100) for sibling in range(4)]
    for _ in range(300):
        proposal = drafter.propose(sequences, np.ones(4), StepSize(4, 0, 0), np.zeros(4), None)
        chosen.append(4 + sum(map(len, proposal.drafts)))
        drafter.cost.note(StepSize(chosen[-1], 0, 0), max(free_rows, chosen[-1]) * rng.lognormvariate(0, 0.03))
    assert np.mean(list(map(rate, chosen[100:]))) > min_fraction * max(map(rate, range(4, 65)))


@pytest.mark.parametrize(
    ("row_cost", "reading_cost", "attending_cost", "acceptance", "pays"),
    [
        pytest.param(0.004, 1e-5, 3e-7, 0.9, True, id="a GPU"),
        pytest.param(0.2, 2e-4, 3e-5, 0.9, True, id="a CPU"),
        pytest.param(0.2, 2e-4, 2e-4, 0.9, False, id="attention is bound by arithmetic"),
        pytest.param(0.2, 2e-5, 3e-6, 0.9, False, id="KV is small"),
        pytest.param(0.2, 2e-4, 3e-5, 0.3, False, id="drafts are poor"),
    ],
)
@pytest.mark.parametrize("error", [0.7, 2])
def test_self_drafts_are_chosen_where_they_pay(row_cost, reading_cost, attending_cost, acceptance, pays, error):
    def seconds(size):
        return 1 + row_cost * size.rows + reading_cost * size.kv_tokens + attending_cost * size.attended_tokens

    count = 8 if row_cost > 0.1 else 32
    plain = StepSize(count, 8000 * count, 8000 * count)
    option = SelfDraftOption(StepSize(count, 700 * count, 700 * count), 256 // count - 1)

    def steps_of(depth):
        return [option.draft_step] * depth + [
            StepSize(count * (1 + depth), plain.kv_tokens, plain.kv_tokens * (1 + depth))
        ]

    def rate(depths):
        tokens = sum(acceptance**place for depth in depths for place in range(1 + depth))
        return tokens / sum(seconds(size) for depth in depths for size in steps_of(depth))

    rng = random.Random(0)
    drafter = Drafter(NgramTable(), 256, error * reading_cost, self_drafts=True)
    request = Request(0, [1], SamplingParams(), [0] * count, [[]] * count, set(), False)
    sequences = [Sequence(request, sibling, array("i", [1]), 0, 100) for sibling in range(count)]
    depths = []
    for _ in range(400):
        depth = drafter.propose(sequences, np.ones(count), plain, np.full(count, 8000), option).self_draft_depth
        depths.append(depth)
        for size in steps_of(depth):
            drafter.cost.note(size, seconds(size) * rng.lognormvariate(0, 0.03))
        for _ in range(count if depth else 0):
            accepted = next((place for place in range(depth) if rng.random() > acceptance), depth)
            drafter.acceptance.note(accepted, accepted < depth)
    best = max(rate([depth]) for depth in range(8))
    assert (best > 1.3 * rate([0])) == pays
    assert rate(depths) > (0.93 * best if pays else 0.97 * rate([0]))
