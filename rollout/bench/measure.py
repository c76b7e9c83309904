"""Times generation and syncs through the public interfaces."""

import statistics
import time
from dataclasses import dataclass
from typing import Any

import torch

from rollout.bench import roofline, workloads
from rollout.client.blocking import BlockingApi
from rollout.frontend.hub import folder_of, load_tokenizer
from rollout.models.config import ModelConfig
from rollout.models.decoder import model_of
from rollout.models.registry import read_config
from rollout.models.sharding import shard_of
from rollout.protocol.errors import InvalidRequest
from rollout.protocol.options import EngineOptions
from rollout.protocol.sampling_params import SamplingParams
from rollout.weights.layout import DTYPES
from trainer_bridge import RolloutClient

_SYNC_REPEATS = 7


@dataclass
class Results:
    """What `rollout bench` reports. The field names are the keys of its JSON."""

    setting: str
    startup_seconds: float
    machine: roofline.Machine
    tokens_per_second: dict[str, float]
    roofline_tokens_per_second: dict[str, float]
    sync_bytes: int
    sync_seconds: dict[str, float]  # by transport, and for one plain copy


def tokens_per_second(engine: BlockingApi, work: workloads.Work, num_turns: int = 1, **params: Any) -> float:
    """Returns the output rate on `work`, with one request for each sample and a cold prefix cache."""
    params.setdefault("ignore_eos", True)

    def generate(turn: workloads.Work) -> list[list[int]]:
        sampling_params = [SamplingParams(max_tokens=length, **params) for _, length in turn]
        samples = engine.generate([prompt for prompt, _ in turn], sampling_params)
        for sample in samples:
            if sample.error:
                raise InvalidRequest(f"The workload does not fit this model: {sample.error}")
        return [sample.token_ids for sample in samples]

    engine.flush_cache()
    return workloads.rate_of(generate, work, num_turns)


def random_weights(config: ModelConfig, dtype: torch.dtype, device: str) -> dict[str, torch.Tensor]:
    """Returns a full set of small random weights, by their names in a checkpoint."""
    layout = model_of(config, shard_of(config, 0, 1)).layout
    shapes = {name: layout.wholes.get(name, spec).shape for name, spec in layout.places.items()}
    return {name: torch.rand(shape, dtype=dtype, device=device) / 32 for name, shape in shapes.items()}


def sync_seconds(engine: BlockingApi, weights: dict[str, torch.Tensor]) -> dict[str, float]:
    """Returns the median time of a sync by each transport, after a warm-up, and the time of one plain copy."""
    copies = [torch.ones_like(tensor) for tensor in weights.values()]
    seconds = {"plain copy": roofline.best_seconds(lambda: torch._foreach_copy_(copies, list(weights.values())))}
    for transport in ("ipc", "broadcast", "http"):
        if transport == "broadcast" and copies[0].is_cuda:  # NCCL needs the trainer on a GPU of its own
            continue
        times = [engine.update_weights(weights, transport=transport).seconds for _ in range(1 + _SYNC_REPEATS)]
        seconds[transport] = statistics.median(times[1:])
    return seconds


def measure(model: str, workload_names: list[str], sync: bool, **options: Any) -> Results:
    """Launches a server with these engine options, and times its start, the workloads and, with `sync`, its syncs."""
    for name in workload_names:
        if name not in workloads.SHAPES:
            raise InvalidRequest(f"Unknown workload {name!r}. Choose from {', '.join(workloads.SHAPES)}")

    started = time.perf_counter()
    with RolloutClient.launch(model, **options) as client:
        client.generate([[1, 2, 3, 4]], SamplingParams(max_tokens=1))
        startup_seconds = time.perf_counter() - started

        status = client.status()
        folder = folder_of(model)
        config = read_config(folder, trust_remote_code=False)
        dtype = DTYPES[status.dtype]
        compute_dtype = DTYPES[status.compute_dtype]
        num_threads = status.threads * status.tp_size
        token_ids = workloads.corpus(load_tokenizer(EngineOptions(model=model), folder), config.vocab_size)
        works = {name: workloads.build(workloads.SHAPES[name], token_ids) for name in workload_names}
        rates = {
            name: tokens_per_second(client, work, workloads.SHAPES[name].num_turns) for name, work in works.items()
        }
        machine = roofline.measure_machine(status.device, compute_dtype, num_threads)

        sync_bytes = 0
        seconds_by_transport = {}
        if sync:
            weights = random_weights(config, dtype, status.device)
            sync_bytes = sum(tensor.nbytes for tensor in weights.values())
            seconds_by_transport = sync_seconds(client, weights)

    setting = f"{model}, {status.dtype}, {status.device}"
    if status.device == "cpu":
        setting += f", {num_threads} threads computing in {status.compute_dtype}"
    roofline_rates = {}
    for name, work in works.items():
        episodes = workloads.as_episodes(work, workloads.SHAPES[name].num_turns)
        roofline_rates[name] = roofline.best_rate(episodes, config, machine, dtype.itemsize, compute_dtype.itemsize)
    return Results(setting, startup_seconds, machine, rates, roofline_rates, sync_bytes, seconds_by_transport)
