"""One rank's scheduler and model runner in this process, which saves an engine's start and its self-check."""

from types import SimpleNamespace

import torch

from rollout import SamplingParams
from rollout.kernels.backends import ops_for
from rollout.kernels.reference import ReferenceOps
from rollout.models.decoder import model_of
from rollout.models.registry import read_config
from rollout.models.sharding import shard_of
from rollout.protocol.options import EngineOptions
from rollout.protocol.worker import Request
from rollout.scheduler.scheduler import Scheduler
from rollout.weights.store import WeightStore
from rollout.worker.memory_plan import plan_memory
from rollout.worker.model_runner import ModelRunner

CPU = torch.device("cpu")


def runner_here(folder, tensors, kernels, **options):
    """Returns a runner of the config in `folder`, and its limits. Triton kernels are interpreted."""
    config = read_config(folder, trust_remote_code=False)
    model = model_of(config, shard_of(config, 0, 1))
    ops = ops_for(kernels, CPU, torch.float32, 1, deterministic=False)
    # Triton's layout of weights is the reference's, and the interpreter would take seconds to copy them.
    writer = ReferenceOps(CPU, torch.float32, torch.float32) if kernels == "triton" else ops
    store = WeightStore(model.layout, writer, may_round=False, staging=False)
    transaction = store.begin(staged=False)
    for name, tensor in tensors.items():
        transaction.write_whole(name, tensor)
    store.commit()

    options = EngineOptions(model="", staging=False, **options)
    limits = plan_memory(options, config, ops, 2**33, 2**33).limits
    return ModelRunner(model, ops, limits, store, None), limits


def generate_here(folder, tensors, kernels, prompt, max_tokens, n=2):
    """Returns samples of one prompt."""
    runner, limits = runner_here(folder, tensors, kernels, kv_cache_tokens=256, max_running=n)
    scheduler = Scheduler(limits)
    params = SamplingParams(max_tokens=max_tokens)
    scheduler.add([Request(0, prompt, params, list(range(n)), [[] for _ in range(n)], set(), streamed=False)])
    finished = []
    while step := scheduler.plan():
        runner.launch(step)
        finished += scheduler.accept(runner.collect(), 0, 0.01)[1].deltas
    assert len(finished) == n
    return [SimpleNamespace(prompt_ids=prompt, token_ids=each.token_ids, logprobs=each.logprobs) for each in finished]
