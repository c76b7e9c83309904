"""Syncs from trainers of several ranks."""

import json
import re
import signal

import pytest
from support import WIDE, assert_serves, saved, serving, tiny_model, trainer_ranks, wait_until

from rollout import InvalidState
from trainer_bridge import RolloutClient

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def wide_folder(tmp_path_factory):
    return saved(tiny_model(**WIDE), tmp_path_factory.mktemp("wide"))


@pytest.fixture(scope="module")
def urls(wide_folder):
    """Of engines with one rank and with two."""
    flags = ("--device", "cpu", "--timeout", 10)
    with serving(wide_folder, *flags) as one, serving(wide_folder, *flags, "--tp-size", 2) as two:
        yield [one.url, two.url]


@pytest.mark.parametrize(
    ("ranks", "styles"),
    [
        (2, "fsdp2"),
        pytest.param(1, "fsdp2 ddp", marks=slow),
        pytest.param(2, "ddp fsdp1 fsdp2-lora fsdp1-lora", marks=slow),
        pytest.param(3, "fsdp2 fsdp1", marks=slow),
        pytest.param(4, "hybrid tensor", marks=slow),
    ],
)
def test_every_layout_lands_exact_weights(urls, ranks, styles):
    with trainer_ranks(ranks, "sharded", " ".join(urls), styles) as trainers:
        assert [trainer.wait() for trainer in trainers] == [0] * ranks


@slow
def test_a_broadcast_to_two_replicas_is_one_gather_made_a_bucket_at_a_time(urls):
    with trainer_ranks(2, "measure-gather", ",".join(urls)) as trainers:
        carried = [list(map(int, trainer.communicate()[0].split())) for trainer in trainers]
    size = 4 * tiny_model(**WIDE).num_parameters()
    assert all(size <= total < 1.01 * size and largest <= 8 << 20 for total, largest in carried)
    for url in urls:
        with RolloutClient(url) as client:
            assert_serves(client, tiny_model(seed=3, **WIDE))


@slow
def test_packed_fused_and_adapted_tensors_are_cut_where_they_are_sharded():
    with trainer_ranks(3, "sharded-parts") as trainers:
        assert [trainer.wait() for trainer in trainers] == [0, 0, 0]


@slow
def test_a_sharded_multimodal_model_launches_and_syncs():
    with trainer_ranks(2, "sharded-multimodal") as trainers:
        assert [trainer.wait() for trainer in trainers] == [0, 0]


@slow
def test_the_ranks_of_a_sharded_model_launch_one_engine():
    with trainer_ranks(2, "launch-sharded") as trainers:
        assert [trainer.wait() for trainer in trainers] == [0, 0]


@slow
@pytest.mark.parametrize("phase", ["begin", "put", "commit"])
@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize(("fate", "seconds"), [(signal.SIGKILL, 5), (signal.SIGSTOP, 8)], ids=["killed", "frozen"])
def test_a_lost_trainer_rank_is_named_and_the_old_version_stays(urls, victim, phase, fate, seconds):
    def next_sync_succeeds():
        try:
            return client.update_weights(tiny_model(**WIDE))
        except InvalidState:
            return False

    with (
        trainer_ranks(2, "lose-a-rank", urls[1], victim, phase, int(fate)) as trainers,
        RolloutClient(urls[1]) as client,
    ):
        waited, message = json.loads(trainers[1 - victim].stdout.readline())
        assert waited < seconds and re.search(rf"[Rr]anks? \[?{victim}", message), message
        assert assert_serves(client, tiny_model(seed=3, **WIDE))[0].weight_versions[0] == 50
        assert wait_until(next_sync_succeeds, seconds=15).version == 51
