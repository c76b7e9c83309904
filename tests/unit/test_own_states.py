"""The general path's store of caches, and its lockstep."""

import random
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from rollout.models.hf_backend.lockstep import Lockstep
from rollout.models.hf_backend.states import StateStore


@pytest.mark.parametrize("seed", range(5))
def test_states_keep_their_values_through_forks_and_regrouping_and_take_no_spare_memory(seed):
    rng = random.Random(seed)
    store = StateStore()
    truth = {}
    for step in range(1, 200):
        sources = sorted(rng.sample(sorted(truth), rng.randint(0, len(truth))))
        others = [state for state in range(12) if state not in sources]
        targets = [others.pop(rng.randrange(len(others))) if others and rng.random() < 0.2 else s for s in sources]
        if sources:
            home = store.advance(sources, targets)
            values = home.cache.layers[0]["state"]
            assert values[:, 0].tolist() == [truth[source] for source in sources]
        else:
            targets = others[:3]
            home = store.create(targets)
            values = torch.zeros(3, 1, dtype=torch.int64)
            home.cache = SimpleNamespace(layers=[{"state": values, "count": torch.tensor(0)}])
        values[:, 0] = torch.tensor(targets) + 100 * step  # in place, as transformers' layers write
        truth |= {target: target + 100 * step for target in targets}
        if rng.random() < 0.3:
            store.free([freed := rng.randrange(12)])
            truth.pop(freed, None)
        store.compact()
        assert sum(len(home.cache.layers[0]["state"]) for home in set(store._homes.values())) == len(truth)


def test_samples_that_stay_together_are_not_copied():
    store = StateStore()
    home = store.create([1, 4])
    assert store.advance([1, 4], [1, 4]) is home


def test_a_pass_that_skips_a_meeting_waits_for_the_others_at_the_next():
    lockstep = Lockstep()
    meetings = []

    def shared(order, arguments):
        meetings.append((order, lockstep.members))
        return [argument + 1 for argument in arguments]

    def forward_pass(value, orders):
        for order in orders:
            assert lockstep.meet(order, partial(shared, order), value) == value + 1

    lockstep.run([partial(forward_pass, 10, [0, 2]), partial(forward_pass, 20, [0, 1, 2])])
    assert meetings == [(0, (0, 1)), (1, (1,)), (2, (0, 1))]


def test_an_error_in_one_pass_ends_the_others():
    lockstep = Lockstep()
    ended = []

    def waiting():
        try:
            lockstep.meet(0, list, None)
        finally:
            ended.append(True)

    with pytest.raises(ZeroDivisionError):
        lockstep.run([waiting, lambda: 1 / 0])
    assert ended and not lockstep.can_wait
