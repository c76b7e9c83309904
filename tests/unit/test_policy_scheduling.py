"""Named policies in the scheduler, against a model of KV and states in which each remembers whose weights made it."""

import itertools
import random

import pytest
from support.mock_rank import Clairvoyant, Simulation

NUMBERS = {None: 0, "a": 1, "b": 2, "c": 255}
CACHES = {"plain": {}, "windows": {"windows": (6,)}, "states": {"states": 12}}


class WithPolicies(Simulation):
    """Gives a named policy new weights with each commit, and keeps its version, by which tokens are checked, at 0."""

    def __init__(self, *arguments, **limits):
        super().__init__(*arguments, **limits)
        self.commits = itertools.count()
        self.weights = {}  # by policy: the commit that it has
        self.groups = {}
        self.policy_in = {}  # by slot
        self.num_mixed_steps = 0
        for name in NUMBERS:
            self.commit(name)

    def commit(self, name):
        self.finish_steps(0)
        self.weights[name] = next(self.commits)
        self.scheduler.note_commit(name, NUMBERS[name], 0, keeps_kv=False)

    def regroup(self, rng):
        self.finish_steps(0)
        self.groups = {number: rng.choice([0, 0, 1, number]) for number in NUMBERS.values() if number}
        self.scheduler.set_step_groups(self.groups)

    def salt_of(self, new_sequence):
        self.policy_in[new_sequence.slot] = NUMBERS[new_sequence.params.policy]
        return self.weights[new_sequence.params.policy]

    def run(self, step):
        super().run(step)
        policies = step.policies.tolist()
        assert policies == [self.policy_in[slot] for slot in step.slots.tolist()]
        assert len({self.groups.get(number, 0) for number in policies}) <= 1
        self.num_mixed_steps += len(set(policies)) > 1


@pytest.mark.parametrize("cache", CACHES)
def test_no_sequence_reads_what_other_weights_have_computed_and_a_step_has_one_group(cache):
    rng = random.Random(cache)
    num_mixed_steps = 0
    for _ in range(20):
        running = rng.randint(1, 8)
        sizes = (rng.choice([30, 60]), running, running + rng.choice([0, 3, 30]))
        run = WithPolicies(*sizes, Clairvoyant(rng, running), **CACHES[cache])
        stem = [rng.randrange(3) for _ in range(20)]
        for _ in range(80):
            event = rng.random()
            name = rng.choice(list(NUMBERS))
            prompt = stem[: rng.randint(1, 20)]
            if event < 0.2:
                run.submit(prompt, n=rng.randint(1, 3), max_tokens=20, prompt_logprobs=event < 0.04, policy=name)
            elif event < 0.25:
                run.score(prompt, rng.choices(range(3), k=rng.randint(1, 15)), policy=name)
            elif event < 0.3:
                run.commit(name)
            elif event < 0.34:
                run.regroup(rng)
            elif run.scheduler.has_work:
                run.step()
        run.drain()
        num_mixed_steps += run.num_mixed_steps
    assert num_mixed_steps > 50


def test_groups_take_turns_and_another_policys_commit_costs_a_sample_nothing():
    run = WithPolicies()
    run.scheduler.set_step_groups({1: 1, 2: 2})
    for name in (None, "a", "b"):
        run.submit([1, 2, 3, 4, 5], max_tokens=9, ignore_eos=True, policy=name)
    assert [run.step().policies[0] for _ in range(6)] == [0, 1, 2] * 2
    run.commit(None)
    assert sorted(len(run.step().tokens) for _ in range(3)) == [1, 1, 7]
    run.drain()
