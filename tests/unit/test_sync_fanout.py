"""A pool's two-phase commit, on mock replicas."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from rollout.protocol import sync_commands as commands
from rollout.protocol.errors import EngineUnavailable, SyncError
from rollout.protocol.outputs import SyncReport
from rollout.replicas.sync_fanout import SyncFanout

SCHEMA = commands.Schema({}, {}, "float32", may_round=False)


async def pass_turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


class Replica:
    """Takes each command after a random number of turns, so that one may overtake another. It can be lost."""

    def __init__(self, name, rng, tp_size):
        self.name = name
        self.rng = rng
        self.channel = object()
        self.status = SimpleNamespace(version=0, epoch=0, tp_size=tp_size, staging=True, has_weights=True)
        self.commands = []
        self.begin = None
        self.digest = "same"
        self.lost_at = ()

    async def call(self, command):
        await pass_turns(self.rng.randrange(8))
        if not self.status or isinstance(command, self.lost_at):
            self.status = None
            raise EngineUnavailable(f"{self.name} is down")
        self.commands.append(command)
        if isinstance(command, commands.SyncBegin):
            self.begin = command
            sizes = {"ranks": self.status.tp_size, "bucket_bytes": 8, "timeout": 1}
            return commands.SyncOpened(sync_id=command.sync_id, schema=SCHEMA, device="cpu", link_id=None, **sizes)
        if isinstance(command, commands.SyncAbort):
            self.begin = None
            return None
        if not self.begin:
            raise SyncError("The sync was aborted")
        match command:
            case commands.SyncConnect():
                return commands.Connected(self.name, [], [])
            case commands.SyncPrepare():
                return self.digest
            case commands.SyncCommit():
                return self._commit()

    def _commit(self):
        self.status.version = self.begin.version
        self.status.epoch = self.begin.epoch
        self.begin = None
        costs = {"bytes": 8, "seconds": self.status.tp_size, "stall_seconds": 0}
        how = {"transport": "http", "staged": True, "verified": False}
        return SyncReport(version=self.status.version, epoch=self.status.epoch, **costs, **how)


class Pool:
    """Stands in for the replica set and the router."""

    def __init__(self, seed=0):
        rng = random.Random(seed)
        self.replicas = [Replica(f"Replica {index}", rng, tp_size) for index, tp_size in enumerate((2, 4, 1))]
        self.newest = SimpleNamespace(version=0, epoch=0)
        self.fanout = SyncFanout(self, self)

    @property
    def up(self):
        return [replica for replica in self.replicas if replica.status]

    serving = up

    async def refresh(self):
        pass

    async def note_commit(self, report):
        self.newest = SimpleNamespace(version=report.version, epoch=report.epoch)

    def versions(self):
        return [replica.status.version for replica in self.up]

    async def sync(self, transport="http"):
        await self.fanout.call(commands.SyncBegin(sync_id="a"))
        await self.fanout.call(commands.SyncPut(sync_id="a", pieces=[], transport=transport))
        return await self.fanout.call(commands.SyncCommit(sync_id="a"))


def test_replicas_get_one_version_and_epoch_and_the_report_is_the_slowests():
    pool = Pool()
    report = asyncio.run(pool.sync())
    assert {(replica.status.version, replica.status.epoch) for replica in pool.replicas} == {(1, report.epoch)}
    assert report.seconds == 4


def test_no_replica_commits_if_one_has_other_values():
    pool = Pool()
    pool.replicas[1].digest = "other"
    with pytest.raises(SyncError, match="different values"):
        asyncio.run(pool.sync())
    assert pool.versions() == [0, 0, 0] and not any(replica.begin for replica in pool.replicas)


@pytest.mark.parametrize("lost_at", [commands.SyncBegin, commands.SyncPut, commands.SyncPrepare, commands.SyncCommit])
def test_a_sync_goes_on_without_a_lost_replica(lost_at):
    pool = Pool()
    pool.replicas[0].lost_at = lost_at
    asyncio.run(pool.sync())
    assert pool.versions() == [1, 1] and pool.newest.version == 1


def test_a_lost_replica_fails_a_broadcast():
    pool = Pool()
    pool.replicas[0].lost_at = commands.SyncPut
    with pytest.raises(EngineUnavailable, match="Replica 0"):
        asyncio.run(pool.sync("broadcast"))
    assert pool.versions() == [0, 0] and not any(replica.begin for replica in pool.up)


def test_each_replicas_ranks_follow_the_last_ones_and_a_restarted_replica_is_left_out():
    async def main():
        opened = await pool.fanout.call(commands.SyncBegin(sync_id="a"))
        rendezvous = commands.Rendezvous("127.0.0.1", 1, "gloo", size=1 + opened.ranks)
        await pool.fanout.call(commands.SyncConnect(sync_id="a", rendezvous=rendezvous))
        assert [replica.commands[-1].rendezvous.first_rank for replica in pool.replicas] == [1, 3, 7]
        pool.replicas[1].channel = object()
        await pool.fanout.call(commands.SyncCommit(sync_id="a"))

    pool = Pool()
    asyncio.run(main())
    assert pool.versions() == [1, 0, 1]


@pytest.mark.parametrize("seed", range(200))
def test_whenever_the_trainer_aborts_or_leaves_all_replicas_commit_or_none_does(seed):
    async def main():
        trainer = asyncio.create_task(pool.sync())
        await pass_turns(1 + seed % 61)
        if seed % 2:
            trainer.cancel()
        await pool.fanout.call(commands.SyncAbort(sync_id="a"))
        (ending,) = await asyncio.gather(trainer, return_exceptions=True)
        assert isinstance(ending, SyncReport | SyncError | asyncio.CancelledError)

    pool = Pool(seed)
    asyncio.run(main())
    assert set(pool.versions()) == {pool.newest.version}
