"""From settings to a worker that is serving."""

import dataclasses
import gc
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch
import zmq
from huggingface_hub import snapshot_download

from rollout.distributed.tp_group import TPGroup
from rollout.kernels.cpu.ngrams import NgramTable
from rollout.kernels.ops import Ops
from rollout.kernels.paged_memory import DevicePages
from rollout.models.base import Model
from rollout.models.config import ModelConfig
from rollout.models.decoder import model_of
from rollout.models.registry import read_config
from rollout.models.sharding import Shard, shard_of
from rollout.protocol.errors import StartupError
from rollout.protocol.options import EngineOptions
from rollout.protocol.outputs import ModelInfo
from rollout.protocol.worker import Followers, Ready, WorkerSettings
from rollout.scheduler.scheduler import Scheduler
from rollout.scheduler.speculation import Drafter
from rollout.sync.checkpoint.checkpoint import Checkpoint
from rollout.sync.checkpoint.folders import ADAPTER_WEIGHTS, model_folders, named_base
from rollout.sync.checkpoint.saved_files import SINGLE_FILE, weight_files
from rollout.sync.checkpoint.served_model import ServedModel
from rollout.utils.zmq_endpoints import address_of
from rollout.weights.layout import DTYPES, dtype_name
from rollout.weights.model_config import config_fields
from rollout.weights.store import WeightStore
from rollout.worker import hardware
from rollout.worker.core import EngineCore
from rollout.worker.executor import Executor, Worker
from rollout.worker.frontend_link import FrontendLink
from rollout.worker.heartbeat import HeartbeatSender
from rollout.worker.kernel_choice import check_kernels, choose_ops
from rollout.worker.memory_manager import MemoryManager
from rollout.worker.memory_plan import MemoryPlan, plan_memory
from rollout.worker.model_runner import ModelRunner
from rollout.worker.weight_receiver import WeightReceiver


@dataclasses.dataclass(frozen=True)
class _Resources:
    """What this worker has to compute with."""

    device: torch.device
    threads: int

    def make_ops(self, options: EngineOptions, config: ModelConfig, dtype: torch.dtype) -> Ops:
        return choose_ops(options, config, self.device, dtype, self.threads)


class _MemorySizes(NamedTuple):
    """A device's memory at start, in bytes. With several ranks, each number is the least of theirs."""

    free: int
    total: int


def serve(settings: WorkerSettings, frontend_link: FrontendLink) -> None:
    """Builds this rank's model without weights, tells the frontend that it is ready, and runs its loop for ever."""
    options = settings.options
    heartbeat = frontend_link.heartbeat
    resources = _set_up_device(settings)
    with heartbeat.doing("reading the config", patient=True):
        config = read_config(Path(settings.folder), options.trust_remote_code)
        shard = shard_of(config, settings.rank, options.tp_size)
    tp_group, sizes = _meet_other_ranks(settings, resources.device, heartbeat)
    config, dtype = _choose_config_and_dtype(settings, config, shard, resources, sizes, heartbeat)

    ops = resources.make_ops(options, config, dtype)
    plan = plan_memory(options, config, ops, sizes.free, sizes.total)
    model = model_of(config, shard)
    store = _allocate_weights(options, model, ops, plan)
    served = _served(model)
    with heartbeat.doing("reading the model's names", patient=True):
        served.add_other_names(store.schema)
    with heartbeat.doing("compiling kernels", patient=True):
        check_kernels(resources.make_ops(options, config, dtype), config, shard)
        runner = ModelRunner(model, ops, plan.limits, store, tp_group)
        if isinstance(runner.kv_memory, DevicePages) and plan.limits.staging_pages:
            store.stage_in(runner.kv_memory.lendable)
        runner.warm_up()
        scheduler = _make_scheduler(options, plan, config) if settings.rank == 0 else None

    worker = Worker(runner, MemoryManager(runner, store, tp_group, plan.growth, settings.local_ranks), heartbeat)
    receiver = WeightReceiver(settings, served, store, resources.device, plan.bucket_bytes, frontend_link)
    inbox = settings.endpoints.inbox(zmq.Context[zmq.Socket].instance(), f"loop-{settings.rank}")
    info = _model_info(options, config, plan, ops, resources)
    gc.freeze()  # or a full collection walks all of torch and transformers in the middle of a step
    frontend_link.send(_ready(settings, info, model, store, plan, address_of(inbox), receiver.address))
    if scheduler is None:
        worker.follow(inbox)
    else:
        executor = Executor(worker, _connect_to_followers(settings, inbox))
        EngineCore(info, scheduler, executor, frontend_link).run(inbox)


def _set_up_device(settings: WorkerSettings) -> _Resources:
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)  # the kernels have threads of their own
    device = hardware.rank_device(settings.options.device, settings.local_rank, settings.local_ranks)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        torch.set_float32_matmul_precision("highest")  # TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1 would round to TF32
    threads = settings.options.threads or max(1, hardware.usable_cores() // settings.local_ranks)
    return _Resources(device, threads)


def _meet_other_ranks(
    settings: WorkerSettings, device: torch.device, heartbeat: HeartbeatSender
) -> tuple[TPGroup | None, _MemorySizes]:
    """Returns the group, if there is more than one rank, and the memory that every rank has."""
    if settings.options.tp_size == 1:
        return None, _MemorySizes(hardware.free_bytes(device, settings.local_ranks), hardware.total_bytes(device))
    with heartbeat.doing("meeting the other ranks", patient=True):
        tp_group = TPGroup(settings, device)
        tp_group.connect()
    heartbeat.tp_group = tp_group
    with heartbeat.doing("setting up symmetric memory (TORCH_SYMM_MEM_DISABLE_MULTICAST=1 skips this)"):
        tp_group.set_up_symmetric_memory(hardware.host_id())
    with heartbeat.doing("measuring free memory"):  # last, since the buffers of both kinds of collective are not free
        free = tp_group.all_reduce_min(hardware.free_bytes(device, settings.local_ranks))
        return tp_group, _MemorySizes(free, tp_group.all_reduce_min(hardware.total_bytes(device)))


def _choose_config_and_dtype(
    settings: WorkerSettings,
    config: ModelConfig,
    shard: Shard,
    resources: _Resources,
    sizes: _MemorySizes,
    heartbeat: HeartbeatSender,
) -> tuple[ModelConfig, torch.dtype]:
    """Lets the checkpoint, if one is to be loaded, correct the config and choose a dtype that the user has not."""
    options = settings.options
    dtype = DTYPES.get(options.weight_dtype, config.dtype)
    if options.initial_weights != "checkpoint":
        return config, dtype
    if not _has_weights(model_folders(Path(settings.folder)).base):
        # Refuses a model that cannot fit before downloading it.
        plan_memory(options, config, resources.make_ops(options, config, dtype), sizes.free, sizes.total)
    with heartbeat.doing("downloading weights", patient=True):
        config, saved_dtype = _fit_to_checkpoint(settings, config, shard)
    return config, DTYPES.get(options.weight_dtype, saved_dtype)


def _has_weights(folder: Path) -> bool:
    files = weight_files(folder)
    return bool(files) and all(file.exists() for file in files)


def _open_checkpoint(model: str, folder: Path) -> Checkpoint:
    """Downloads the weights that the hub's cache lacks: the model's, or an adapter's and its base's."""
    folders = model_folders(folder)
    if folders.adapter and not Path(model).is_dir() and not (folder / ADAPTER_WEIGHTS).exists():
        snapshot_download(model, revision=folder.name, allow_patterns=[ADAPTER_WEIGHTS])
    if base := named_base(folder):
        model = base.name
    if not Path(model).is_dir() and not _has_weights(folders.base):
        names = [file.name for file in weight_files(folders.base)] or [SINGLE_FILE]
        snapshot_download(model, revision=folders.base.name, allow_patterns=names)
    if not weight_files(folders.base):
        raise StartupError(f"{model} has no safetensors files. To run without them, set initial_weights='random'")
    return Checkpoint(folder)


def _served(model: Model) -> ServedModel:
    return ServedModel(model.config.transformers_config, model.embedding_name, model.head_name, model.config.is_native)


def _fit_to_checkpoint(settings: WorkerSettings, config: ModelConfig, shard: Shard) -> tuple[ModelConfig, torch.dtype]:
    """Returns the config and the dtype that the saved tensors call for."""
    folder = Path(settings.folder)
    checkpoint = _open_checkpoint(settings.options.model, folder)
    if changes := checkpoint.config_changes(_served(model_of(config, shard))):
        config = read_config(folder, settings.options.trust_remote_code, **changes)
    if checkpoint.adapter_pairs:
        model = model_of(config, shard)
        if checkpoint.needs_float32(model.layout, _served(model)):
            return config, torch.float32
    return config, checkpoint.dtype


def _allocate_weights(options: EngineOptions, model: Model, ops: Ops, plan: MemoryPlan) -> WeightStore:
    may_round = options.weight_dtype != "auto" or model.config.has_master_weights
    store = WeightStore(model.layout, ops, may_round=may_round, staging=plan.staging and not plan.limits.staging_pages)
    store.schema.may_round_adapters = options.dtype != "auto"
    store.schema.model_config = config_fields(model.config.transformers_config)
    return store


def _make_scheduler(options: EngineOptions, plan: MemoryPlan, config: ModelConfig) -> Scheduler:
    limits = plan.limits
    drafter = None
    if options.speculation:
        self_drafts = config.is_native and not limits.index_pages  # a model of windows has no long KV to skip
        drafter = Drafter(NgramTable(), limits.max_running, plan.kv_token_cost, self_drafts)
    return Scheduler(limits, drafter, config.vocab_size)


def _model_info(
    options: EngineOptions, config: ModelConfig, plan: MemoryPlan, ops: Ops, resources: _Resources
) -> ModelInfo:
    is_limit_chosen = options.max_model_len or options.kv_cache_tokens
    is_lowered = not is_limit_chosen and plan.limits.max_model_len < config.max_positions
    return ModelInfo(
        model=options.model,
        implementation=config.implementation,
        mixture_layers=len(config.moe.layers) if config.moe else 0,
        device=resources.device.type,
        dtype=dtype_name(ops.weight_dtype),
        compute_dtype=dtype_name(ops.compute_dtype),
        tp_size=options.tp_size,
        max_running=plan.limits.max_running,
        threads=resources.threads,
        vocab_size=config.vocab_size,
        max_model_len=plan.limits.max_model_len,
        max_model_len_lowered_from=config.max_positions if is_lowered else None,
        kv_cache_tokens=(plan.limits.first_pages // plan.limits.pages_per_position - 1) * plan.limits.page_tokens,
        staging=plan.staging,
        timeout=options.timeout,
    )


def _ready(
    settings: WorkerSettings,
    info: ModelInfo,
    model: Model,
    store: WeightStore,
    plan: MemoryPlan,
    loop_inbox: str,
    receiver_inbox: str,
) -> Ready:
    return Ready(
        rank=settings.rank,
        info=info,
        schema=store.schema,
        eos_ids=model.config.eos_ids,
        bucket_bytes=plan.bucket_bytes,
        slices={name: spec.kept for name, spec in model.layout.places.items()},
        host=hardware.host_id(),
        loop_inbox=loop_inbox,
        receiver_inbox=receiver_inbox,
    )


def _connect_to_followers(settings: WorkerSettings, inbox: zmq.Socket) -> list[zmq.Socket]:
    """Waits until the frontend says where the other ranks are, which it does once all are ready."""
    followers = msgspec.msgpack.decode(inbox.recv(), type=Followers)
    return [settings.endpoints.outbox(zmq.Context[zmq.Socket].instance(), address) for address in followers.addresses]
