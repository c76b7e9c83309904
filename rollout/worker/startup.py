"""From settings to a rank that is serving."""

import gc
from collections.abc import Iterator
from pathlib import Path

import torch
import zmq
from huggingface_hub import snapshot_download

from rollout.models.config import read_config
from rollout.models.sharding import layout_of, shard_of
from rollout.protocol.errors import StartupError
from rollout.protocol.ranks import RankSettings, Ready, open_socket
from rollout.protocol.results import ModelInfo
from rollout.weights.checkpoint import Checkpoint, checkpoint_files, load_random
from rollout.weights.layout import DTYPES
from rollout.weights.store import WeightStore
from rollout.worker import machine
from rollout.worker.kernel_choice import check_kernels, choose_ops
from rollout.worker.leader import Leader
from rollout.worker.memory_plan import plan_memory
from rollout.worker.peers import RankGroup
from rollout.worker.pulse import Pulse
from rollout.worker.receiver import Receiver
from rollout.worker.runner import Runner
from rollout.worker.team import Team, follow


def _open_checkpoint(model: str, folder: Path) -> Checkpoint:
    files = checkpoint_files(folder)
    if not Path(model).is_dir() and not (files and all(file.exists() for file in files)):
        names = [file.name for file in files] or ["model.safetensors"]
        snapshot_download(model, revision=folder.name, allow_patterns=names)
    if not checkpoint_files(folder):
        raise StartupError(f"{model} has no safetensors files. To run without them, set initial_weights='random'")
    return Checkpoint(folder)


def _load(store: WeightStore, checkpoint: Checkpoint | None, device: torch.device) -> Iterator[None]:
    transaction = store.open(staged=False, may_round=True)
    yield from checkpoint.load(transaction) if checkpoint else load_random(transaction, device)
    transaction.finish(partial=False)
    store.commit()


def serve(settings: RankSettings, pulse: Pulse) -> None:
    options, rank, ranks, folder = settings.options, settings.rank, settings.options.tp_size, Path(settings.folder)
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)  # the kernels have threads of their own
    device = machine.rank_device(options.device, rank, ranks)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    threads = options.threads or max(1, machine.usable_cores() // ranks)

    with pulse.doing("reading the config", patient=True):
        config = read_config(folder, options.trust_remote_code)
        shard = shard_of(config, rank, ranks)
        peers = RankGroup(settings.sockets, rank, ranks, device, options.deterministic) if ranks > 1 else None
        free = machine.free_bytes(device, ranks)
        free = peers.least(free) if peers else free

    checkpoint, dtype = None, DTYPES.get(options.dtype, config.dtype)
    if options.initial_weights == "checkpoint":
        if not Path(options.model).is_dir():  # refuse a model that cannot fit before downloading it
            plan_memory(options, config, shard, choose_ops(options, config, device, dtype, threads), free)
        with pulse.doing("downloading weights", patient=True):
            checkpoint = _open_checkpoint(options.model, folder)
        dtype = DTYPES.get(options.dtype, checkpoint.dtype)
    ops = choose_ops(options, config, device, dtype, threads)
    plan = plan_memory(options, config, shard, ops, free)
    store = WeightStore(layout_of(config, shard), ops, may_round=options.dtype != "auto", staging=plan.staging)

    with pulse.doing("compiling kernels", patient=True):
        check_kernels(choose_ops(options, config, device, dtype, threads), config, shard)
        runner = Runner(config, shard, ops, plan.limits, store, peers)
    if options.initial_weights != "none":
        chunks = 0
        with pulse.doing("loading weights", lambda: chunks):
            for _ in _load(store, checkpoint, device):
                chunks += 1
        runner.has_weights = True
    with pulse.doing("warming up", patient=True):
        runner.warm_up()

    info = ModelInfo(
        model=options.model,
        device=device.type,
        dtype=store.schema.dtype,
        tp_size=ranks,
        threads=threads,
        vocab_size=config.vocab_size,
        max_model_len=plan.limits.max_model_len,
        kv_cache_tokens=(plan.limits.pages - 1) * plan.limits.page_tokens,
        staging=plan.staging,
        timeout=options.timeout,
    )
    Receiver(settings, store, device, plan.bucket_bytes, pulse)
    inbox = open_socket(zmq.Context.instance(), settings.sockets, f"loop-{rank}", inbox=True)
    gc.freeze()  # or a full collection walks all of torch and transformers in the middle of a step
    pulse.send(Ready(rank, info, store.schema, config.eos_ids, plan.bucket_bytes))
    if rank:
        follow(inbox, runner, pulse)
    else:
        Leader(info, plan.limits, Team(settings, runner, pulse), pulse).run(inbox)
