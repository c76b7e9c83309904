"""The GPU path: interpreted and compiled on any machine, and for real where there is a GPU."""

import contextlib
import importlib
import pkgutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
from safetensors.torch import load_file
from support import (
    PROMPTS,
    TRITON_DEVICE,
    assert_serves,
    bits,
    flashinfer_stand_in,
    gaps,
    generating,
    saved,
    tiny_model,
)
from support.families import build
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map
from triton.runtime.build import compile_module_from_src

from rollout import Engine, SamplingParams, StartupError, SyncError
from rollout.kernels import cuda, memory
from rollout.kernels.backends import GpuCopier, ops_for
from rollout.kernels.batch import PAGE_TOKENS
from rollout.kernels.cpu import packing
from rollout.kernels.cuda import copying
from rollout.kernels.cuda import moe as moe
from rollout.kernels.memory import Arena
from rollout.kernels.reference import ReferenceOps
from rollout.models.decoder import model_of
from rollout.models.registry import read_config
from rollout.models.sharding import shard_of
from rollout.protocol.executor import ReleaseMemory, RestoreMemory
from rollout.protocol.worker import Request
from rollout.scheduler.scheduler import Scheduler, SchedulerConfig
from rollout.weights.store import WeightStore
from rollout.worker import kernel_choice
from rollout.worker.memory_manager import MemoryManager
from rollout.worker.model_runner import ModelRunner

pytestmark = pytest.mark.triton
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="looks inside the interpreter")
REAL_HEADS = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 512}


def test_the_engine_generates_with_triton_and_matches_transformers(tmp_path):
    settings = {"use_sliding_window": True, "sliding_window": 37, "max_window_layers": 1}
    model, other = (tiny_model("qwen3", seed, head_dim=16, **settings) for seed in (0, 1))
    params = SamplingParams(n=3, max_tokens=3, temperature=0.8, top_p=0.9, repetition_penalty=1.2, seed=0)
    with Engine(saved(model, tmp_path), device=TRITON_DEVICE, kernels="triton", max_running=4) as engine:
        assert_serves(engine, model, params, PROMPTS[:2])
        engine.sleep()
        engine.wake(weights_only=True)
        assert engine.update_weights(other).verified and engine.status().asleep
        engine.wake()
        assert_serves(engine, other, params, PROMPTS[:1])


def steps_of(folder, kernels, requests):
    """Runs one rank in this process. Yields the runner before each step, and at last the tokens with their logprobs."""
    config, limits = read_config(folder, trust_remote_code=False), SchedulerConfig(PAGE_TOKENS, 32, 256, 4, 128)
    ops, shard = ops_for(kernels, torch.device("cpu"), torch.float32, 1, deterministic=False), shard_of(config, 0, 1)
    model = model_of(config, shard)
    store = WeightStore(model.layout, ops, may_round=True, staging=False)
    transaction = store.begin(staged=False)
    for name, tensor in load_file(folder / "model.safetensors").items():
        transaction.write_whole(name, tensor)
    store.commit()
    runner, scheduler, finished = ModelRunner(model, ops, limits, store, None), Scheduler(limits), []
    for first_id, (prompt, lengths) in enumerate(requests):
        for sibling, length in enumerate(lengths):
            params = SamplingParams(max_tokens=length, top_k=5 + sibling)
            scheduler.add([Request(10 * first_id + sibling, prompt, params, [sibling], [[]], set(), streamed=False)])
    while step := scheduler.plan():
        yield runner, step
        runner.launch(step)
        finished += scheduler.accept(runner.collect(), 0, 0.01)[1].deltas
    return finished


def run_to_end(steps):
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


class Recording(TorchDispatchMode):
    """Everything that a capture would freeze: kernels, grids, addresses, shapes and scalars."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def note(self, name, *arguments):
        self.calls.append(
            (name, tree_map(lambda a: (a.data_ptr(), a.shape, a.stride()) if torch.is_tensor(a) else a, arguments))
        )

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if not function.is_view:
            self.note(str(function), arguments, keywords)
        return function(*arguments, **keywords or {})

    def kernel(self, name):
        recording = self

        class Kernel:
            def __getitem__(self, grid):
                return lambda *arguments, **options: recording.note(name, grid, arguments, options)

        return Kernel()


@without_gpu
@pytest.mark.parametrize("family", ["llama", pytest.param("deepseek_v3", marks=pytest.mark.slow)])
def test_a_step_in_a_bucket_is_the_same_launches_whatever_its_data(family, tiny_folder, tmp_path, monkeypatch):
    modules = [
        importlib.import_module(found.name) for found in pkgutil.iter_modules(cuda.__path__, f"{cuda.__name__}.")
    ]
    kernels = [
        (module, name)
        for module in modules
        for name, member in vars(module).items()
        if isinstance(member, triton.runtime.KernelInterface)
    ]
    recordings, folder = {}, tiny_folder if family == "llama" else saved(build(family), tmp_path)
    for runner, step in steps_of(folder, "triton", [(PROMPTS[1], [2, 4, 5]), ([3], [7]), ([4, 5], [2])]):
        if 2 < len(step.tokens) <= 4:
            with monkeypatch.context() as patch:
                recording, (program,) = Recording(), runner._programs.values()
                for module, name in kernels:
                    patch.setattr(module, name, recording.kernel(name))
                runner._batch.output_rows.set(len(step.output_sources))
                runner.ops.plan(
                    runner._batch,
                    runner._model.attention_specs,
                    runner._page_tables.host_batch(step),
                )
                with recording:
                    program()
            recordings[tuple(step.positions)] = recording.calls
    first, *others = recordings.values()
    assert {len(positions) for positions in recordings} == {3, 4} and all(calls == first for calls in others)
    # No torch op allocates or reads a value back: there are only products into fixed buffers.
    torch_ops = {name for name, _ in first} - {name for _, name in kernels}
    assert "attend" in dict(first) and torch_ops <= {"aten.mm.out", "aten.mm.dtype_out", "aten.copy_.default"}


@without_gpu
@pytest.mark.slow
def test_flashinfer_is_given_the_right_pages_for_prefill_decode_and_cascade(tiny_folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", flashinfer_stand_in)
    requests = [(PROMPTS[1] * 2, [3, 4, 4, 4]), (PROMPTS[0], [2]), (PROMPTS[2], [8]), ([1], [8]), ([2], [8])]
    actual, expected = (run_to_end(steps_of(tiny_folder, kernels, requests)) for kernels in ("flashinfer", "reference"))
    assert len(actual) == 8
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.token_ids == theirs.token_ids and ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)


def test_kernels_that_cannot_run_say_what_they_need(tiny_folder):
    with pytest.raises(StartupError, match=r"'flashinfer' needs a GPU.*bfloat16 or float16"):
        Engine(tiny_folder, device="cpu", kernels="flashinfer")


@pytest.mark.cuda
@pytest.mark.parametrize("options", [{}, {"deterministic": True}, {"kernels": "flashinfer"}], ids=str)
def test_bfloat16_is_as_close_to_float32_as_that_of_transformers(options, tmp_path):
    if options.get("kernels"):
        pytest.importorskip("flashinfer")
    narrow, exact = tiny_model("qwen3", **REAL_HEADS).bfloat16(), tiny_model("qwen3", **REAL_HEADS)
    exact.load_state_dict(narrow.state_dict())
    params = SamplingParams(n=8, max_tokens=64, ignore_eos=True, seed=0)
    with Engine(saved(narrow, tmp_path), **options) as engine:
        assert engine.status().device == "cuda"
        samples = engine.generate([*PROMPTS, PROMPTS[1] * 20], params)
        if options.get("deterministic"):
            engine.flush_cache()
            assert bits(engine.generate(PROMPTS[:1], params)) == bits(samples[:8])
    ours = torch.cat([gaps(exact, sample) for sample in samples])
    for sample in samples:
        ids = torch.tensor([sample.prompt_ids + sample.token_ids], device="cuda")
        logits = narrow.cuda()(ids[:, :-1]).logits[0, len(sample.prompt_ids) - 1 :].float()
        sample.logprobs = logits.log_softmax(-1)[range(64), sample.token_ids].tolist()
    assert ours.mean() <= 1.1 * torch.cat([gaps(exact, sample) for sample in samples]).mean()


@pytest.mark.cuda
def test_sleep_returns_gpu_memory_and_graphs_survive_it(tiny_folder, model, other):
    with Engine(tiny_folder, kv_cache_tokens=40_000_000) as engine:
        with generating(engine):
            awake = torch.cuda.mem_get_info()[0]
            engine.sleep()
            assert torch.cuda.mem_get_info()[0] - awake > 20_000_000 * 2 * 2 * 24 * 4  # other tests share the GPU
            engine.wake()
        assert_serves(engine, model)
        torch.cuda.memory._set_allocator_settings("expandable_segments:True")
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)  # the tensors below are still being made when the sync starts
            weights = {name: tensor.cuda(non_blocking=True) * 1 for name, tensor in other.state_dict().items()}
            assert engine.update_weights(weights).transport == "ipc"
        assert_serves(engine, other)
        with pytest.raises(SyncError, match=r"shares a GPU.*ipc"):
            engine.update_weights(weights, transport="broadcast")


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs a GPU for each side")
def test_nccl_broadcast_aborts_and_rejoins(tiny_folder, model, other):
    with Engine(tiny_folder, device="cuda:1") as engine:
        weights = {name: tensor.cuda() for name, tensor in other.state_dict().items()}
        with pytest.raises(SyncError, match="Missing"):
            engine.update_weights(iter(list(weights.items())[:5]), transport="broadcast")
        assert_serves(engine, model)
        engine.update_weights(weights, transport="broadcast")
        assert_serves(engine, other)


def test_a_wake_that_does_not_fit_on_every_rank_changes_nothing():
    class Scarce:
        room, is_mapped = 1, False

        def map(self):
            if not Scarce.room:
                raise torch.OutOfMemoryError
            Scarce.room, self.is_mapped = Scarce.room - 1, True

        def unmap(self):
            Scarce.room, self.is_mapped = Scarce.room + 1, False

    arenas = [Arena([((4,), torch.uint8)], torch.device("cpu")) for _ in range(2)]
    for arena in arenas:
        arena._memory, arena._host_copy = Scarce(), [torch.full_like(arena.bytes, 7)]
    assert not Arena.restore(arenas, bool) and Scarce.room == 1
    Scarce.room = 2
    assert not Arena.restore(arenas, lambda fits_here: False) and Scarce.room == 2
    assert Arena.restore(arenas, bool) and all(arena.tensors[0].tolist() == [7] * 4 for arena in arenas)


class MemoryLikeAGpus:
    """What it held is gone once it is unmapped."""

    is_mapped = True

    def __init__(self, arena):
        self.bytes = arena.bytes

    def map(self):
        self.is_mapped = True

    def unmap(self):
        self.bytes.fill_(0xAB)
        self.is_mapped = False


def test_a_sleep_shows_progress_until_the_slowest_rank_has_offloaded_and_empties_torchs_cache(tiny_folder, monkeypatch):
    runner, _ = next(steps_of(tiny_folder, "reference", [([3], [1])]))
    arena = runner.store.live.arena
    arena._memory = MemoryLikeAGpus(arena)
    weights = arena.bytes.clone()
    monkeypatch.setattr(memory, "_PINNED_BYTES", len(weights) // 4)
    progress = []
    emptied = []

    def all_reduce_min(value):  # the other rank has seven parts to our four
        progress.append(manager.num_parts_offloaded)
        return value and len(progress) >= 7

    manager = MemoryManager(runner, runner.store, SimpleNamespace(all_reduce_min=all_reduce_min))
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(True))
    manager.apply(ReleaseMemory(keep_weights=True))
    assert len(set(progress)) == 7 and emptied and not torch.equal(arena.bytes, weights)
    manager.apply(ReleaseMemory(keep_weights=True))
    manager.apply(RestoreMemory(weights_only=False))
    assert torch.equal(arena.bytes, weights)


@without_gpu
def test_attention_keeps_its_states_in_the_memory_that_a_sleep_gives_back(tiny_folder):
    steps = steps_of(tiny_folder, "triton", [([3], [1])])
    runner, _ = next(steps)
    run_to_end(steps)
    (backend,) = runner.ops._attention.values()
    arena = runner.arena.bytes
    for states in (backend._state_sums, backend._state_norms):
        assert 0 <= states.data_ptr() - arena.data_ptr() <= arena.nbytes - states.nbytes


@pytest.mark.parametrize("shape", [(2**26,), (2**21 + 1, 1), (151936, 4096)], ids=str)
def test_the_grid_of_a_checked_copy_is_within_cudas_limits(shape, monkeypatch):
    recording = Recording()
    monkeypatch.setattr(copying, "checked_copy", recording.kernel("checked_copy"))
    values = torch.empty(shape, dtype=torch.bfloat16, device="meta")
    copying.copy(values, values, 0, shape[-1], torch.empty(3, device="meta"))
    ((_, (grid, *_)),) = recording.calls
    assert all(size <= limit for size, limit in zip(grid, (2**31 - 1, 65535, 65535), strict=False))
    assert np.prod(grid) * 32 * 1024 >= values.numel()


def test_the_self_check_runs_on_the_gpu_of_its_ops(tiny_folder, monkeypatch):
    current = [0]

    def exchange(index):
        previous = current[0]
        current[0] = index
        return previous

    monkeypatch.setattr(torch.cuda, "_exchange_device", exchange)
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", exchange)
    monkeypatch.setattr(kernel_choice, "first_wrong_kernel", lambda *_: None if current == [1] else "misplaced")
    config = read_config(tiny_folder, trust_remote_code=False)
    ops = ReferenceOps(torch.device("cuda", 1), torch.float32, torch.float32)
    kernel_choice.check_kernels(ops, config, shard_of(config, 0, 1))
    assert current == [0]


@pytest.fixture
def without_a_compiler(monkeypatch, tmp_path):
    """Each launch of the checked copy first builds a C extension, as on a GPU, and Triton finds nothing to do it."""

    class Kernel:
        def __getitem__(self, grid):
            return lambda *_, **__: compile_module_from_src("#include <Python.h>", "launcher")

    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(copying, "checked_copy", Kernel())
    find_compiler = getattr(triton.runtime.build, "_find_compiler", None)  # newer versions remember the answer
    forget = getattr(find_compiler, "cache_clear", lambda: None)
    forget()
    yield
    forget()


def test_a_trainer_without_a_c_compiler_still_makes_checked_copies(without_a_compiler, caplog):
    source = torch.randn(5, 9)
    expected, copy_stats = torch.zeros(2, 3, dtype=torch.int64)
    target = torch.empty(5, 9, dtype=torch.bfloat16)
    packing.plan_copy(source, torch.empty_like(target), 7, 9)(source, expected)
    copier = GpuCopier()
    for _ in range(2):
        copier.plan(source, target, 7, 9, source.device)(source, copy_stats.zero_())
        assert torch.equal(target, source.bfloat16()) and torch.equal(copy_stats, expected)
    assert caplog.text.count("lacks a C compiler (no-such-compiler)") == 1


@without_gpu
def test_an_engine_without_a_c_compiler_says_so(without_a_compiler, tiny_folder, monkeypatch):
    config = read_config(tiny_folder, trust_remote_code=False)
    ops = ops_for("triton", torch.device("cpu"), torch.float32, 1, deterministic=False)
    ops.is_cuda = True
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    with pytest.raises(StartupError, match=r"needs a C compiler \(no-such-compiler\).*apt install gcc"):
        kernel_choice.check_kernels(ops, config, shard_of(config, 0, 1))


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs a GPU for each rank")
def test_two_gpus_serve_one_model_through_sleep_and_a_sync(tiny_folder, model, other):
    with Engine(tiny_folder, tp_size=2) as engine:
        assert_serves(engine, model)
        engine.sleep()
        engine.wake()
        assert engine.update_weights({name: t.cuda() for name, t in other.state_dict().items()}).transport == "ipc"
        assert_serves(engine, other)
