"""Drives a standalone replica through verl's own managers, in verl's venv, and saves what came back."""

import asyncio
import itertools
import json
import sys
from pathlib import Path

import hydra
import ray
from omegaconf import OmegaConf
from safetensors.torch import load_file
from verl.checkpoint_engine import CheckpointEngineManager
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import Dispatch, register
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.utils import omega_conf_to_dataclass
from verl.workers.rollout.llm_server import FullyAsyncLLMServerClient, LLMServerManager
from verl.workers.rollout.replica import get_rollout_replica_class

from rollout import RolloutError
from trainer_bridge import AsyncRolloutClient
from trainer_bridge.verl.gloo import GlooCheckpointEngine

FIRST, SECOND, MIXTURE, RESULTS = sys.argv[1:]
PROMPT, LENGTH = [5, 6, 7], 4000
Replica = get_rollout_replica_class("rollout")
replica_ranks = itertools.count(1)


class Actor(Worker):
    """Stands where the actor would, and sends the second model's weights."""

    def __init__(self):
        super().__init__()
        self.engine = GlooCheckpointEngine(0, is_master=True)

    @register(dispatch_mode=Dispatch.DP_COMPUTE, blocking=False)
    def execute_checkpoint_engine(self, method, **arguments):
        return getattr(self.engine, method)(**arguments)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL, blocking=False)
    async def update_weights(self, global_steps, mode):
        await self.engine.send_weights(load_file(f"{SECOND}/model.safetensors").items())


def configured(*settings):
    common = ("hydra.searchpath=[pkg://trainer_bridge.verl]", "+preset=cpu", f"actor_rollout_ref.model.path={FIRST}")
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        return hydra.compose("ppo_trainer", [*common, *settings])


async def refusal(attempt):
    try:
        await attempt
    except RolloutError as error:
        return str(error)


async def start_with(*settings):
    sections = configured(*settings).actor_rollout_ref
    replica = Replica(next(replica_ranks), sections.rollout, sections.model)
    await replica.init_standalone()
    return replica


async def main():
    rollout = "actor_rollout_ref.rollout"
    config = configured(
        *(f"{rollout}.{each}" for each in ("nnodes=1", "load_format=auto", "ignore_eos=true", "full_determinism=true")),
        f"+{rollout}.engine_kwargs.rollout={{threads:1,timeout:180}}",
        "+actor_rollout_ref.model.override_config.rms_norm_eps=0.01",
    )
    ray.init(**OmegaConf.to_container(config.ray_kwargs.ray_init) | {"runtime_env": None})
    actor = RayWorkerGroup(RayResourcePool([1]), RayClassWithInitArgs(ray.remote(Actor)), device_name="cpu")
    manager = await LLMServerManager.create(config=config)
    (replica,), client = manager.get_replicas(), manager.get_client(FullyAsyncLLMServerClient)
    engine = AsyncRolloutClient(**await replica.server_handle.connection.remote())
    checkpoints = omega_conf_to_dataclass(config.actor_rollout_ref.rollout.checkpoint_engine)
    syncs, seen = CheckpointEngineManager(checkpoints, actor, [replica]), {}

    async def ask(prompt=PROMPT, images=None, **params):
        call = replica.server_handle.generate.remote
        output = await call(request_id="same", prompt_ids=prompt, sampling_params=params, image_data=images)
        return output.model_dump()

    seen["siblings"] = await asyncio.gather(*(ask(max_tokens=8) for _ in range(4)))
    await replica.server_handle.set_global_steps.remote(-1)  # which forgets those requests, as a new run would have
    await replica.server_handle.set_global_steps.remote(0)
    seen["siblings again"] = await asyncio.gather(*(ask(max_tokens=8) for _ in range(4)))
    seen["scored"] = await ask(list(range(3, 40)), max_tokens=1, prompt_logprobs=0, detokenize=False)
    seen["top-k"] = await ask(list(range(3, 40)), max_tokens=1, prompt_logprobs=8, detokenize=False)
    seen["default length"] = await ask([5] * 1000)

    params = {"max_tokens": LENGTH, "logprobs": True}
    before = (await engine.status()).generated_tokens
    long = asyncio.gather(*(client.generate(str(i), prompt_ids=PROMPT, sampling_params=params) for i in range(3)))
    while (status := await engine.status()).running < 3 or status.generated_tokens < before + 30:
        await asyncio.sleep(0.001)
    await syncs.update_weights(7)
    seen["partial"] = [output.model_dump() for output in await long]

    await replica.abort_all_requests()
    parked = [asyncio.create_task(ask(max_tokens=2)) for _ in range(1100)]  # more than Ray lets in by default
    seen["answered while closed"] = len((await asyncio.wait(parked, timeout=3))[0])
    await replica.resume_generation()
    seen["parked"] = await asyncio.gather(*parked)
    await replica.abort_all_requests(reject_request=True)
    seen["rejected"] = await ask(max_tokens=2)
    await replica.resume_generation()

    replaying = (f"{rollout}.enable_rollout_routing_replay=true", f"{rollout}.load_format=auto")
    moe = await start_with(f"actor_rollout_ref.model.path={MIXTURE}", *replaying)
    routed = await moe.server_handle.generate.remote("routed", PROMPT, {"max_tokens": 6, "seed": 0})
    seen["routed"] = (routed.token_ids, routed.routed_experts.tolist())

    seen["refusals"] = {
        "bad_words": await refusal(ask(bad_words=["a"])),
        "image_data": await refusal(ask(images=["cat"])),
        "top_logprobs": await refusal(ask(prompt_logprobs=1000)),
        "max_model_len": await refusal(ask([5] * 4096)),
        "rollout.logprobs_mode": await refusal(start_with(f"{rollout}.logprobs_mode=raw_logits")),
        "rollout.quantization": await refusal(start_with(f"{rollout}.quantization=fp8")),
        "pipeline_model_parallel_size": await refusal(start_with(f"{rollout}.pipeline_model_parallel_size=2")),
        "computes in float32": await refusal(start_with(f"{rollout}.dtype=bfloat16")),
        "no_such_option": await refusal(start_with(f"+{rollout}.engine_kwargs.rollout.no_such_option=1")),
        "tp_size": await refusal(start_with(f"+{rollout}.engine_kwargs.rollout.tp_size=2")),
        "lora.merge": await refusal(start_with("actor_rollout_ref.model.lora_rank=4")),
        "cache holds 64": await refusal(start_with(f"+{rollout}.engine_kwargs.rollout.kv_cache_tokens=64")),
    }
    Path(RESULTS).write_text(json.dumps(seen))


asyncio.run(main())
