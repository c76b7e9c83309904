"""What a sync leaves of one rank's memory."""

from types import SimpleNamespace

import pytest
import torch

from rollout.kernels.reference import ReferenceOps
from rollout.protocol.errors import InvalidState, SyncError
from rollout.protocol.executor import AbortWrite, BeginWrite, CommitWrite, CopyBase, StageApart
from rollout.protocol.policies import LIVE, LIVE_BASE
from rollout.protocol.sync_commands import Piece
from rollout.weights.buckets import Bucket
from rollout.weights.layout import Layout
from rollout.weights.store import WeightStore
from rollout.worker import hardware
from rollout.worker.memory_manager import MemoryManager


@pytest.fixture
def store_and_manager():
    ops = ReferenceOps(torch.device("cpu"), torch.float32, torch.float32)
    layout = Layout()
    for name in ("first", "second"):
        layout.add(name, name, (4, 8))
    store = WeightStore(layout, ops, may_round=False, staging=True)
    runner = SimpleNamespace(ops=ops, kv_memory=SimpleNamespace(num_pages=0, resize=lambda _: True), pending_steps=0)
    manager = MemoryManager(runner, store, None)
    manager.apply(BeginWrite(staged=True, may_round=False, lora_ranks={}))
    return store, manager


@pytest.mark.parametrize(("ending", "live_value"), [(CommitWrite(), 1), (AbortWrite(), 0)])
def test_tensors_staged_apart_give_their_memory_back_though_a_bucket_keeps_its_plans(
    store_and_manager, ending, live_value
):
    store, manager = store_and_manager
    manager.apply(StageApart(["first"]))
    apart = store.transaction.target.arena.bytes
    bucket = Bucket(torch.ones(4 * 8).view(torch.uint8))
    piece = Piece(name="first", dtype="float32", shape=(4, 8), first_row=0, rows=4, offset=0)
    store.transaction.write_bucket([piece], bucket, len(bucket.bytes), sliced=False)
    assert apart.any()
    manager.apply(ending)
    assert (store.live.weights["first"].data == live_value).all()
    assert not apart.any()  # host memory that has been given back reads as zeros


def test_a_cpu_that_is_short_of_memory_refuses_the_copy_and_the_shared_base_stays_shut(store_and_manager, monkeypatch):
    store, manager = store_and_manager
    manager.apply(CommitWrite({1: LIVE_BASE}))
    manager.apply(BeginWrite(staged=False, may_round=False, lora_ranks={}))
    monkeypatch.setattr(hardware, "free_bytes", lambda *_: 1 << 20)
    with pytest.raises(InvalidState, match="no memory for the weights that named policies keep"):
        manager.apply(CopyBase(LIVE))
    with pytest.raises(SyncError, match="no room"):
        store.transaction.write_whole("first", torch.ones(4, 8))
    assert manager.apply(AbortWrite({1: "its own"}))
    assert store.base_of(1) is store.live and not store.live.arena.bytes.any()


def test_unknown_names_take_no_memory(store_and_manager):
    store, manager = store_and_manager
    manager.apply(StageApart(["third"]))
    assert manager.apply(AbortWrite())
    assert store.transaction is None
