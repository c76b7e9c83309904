"""The engine as a TRL trainer drives it. All processes make the same calls, and the first generates for all."""

import contextlib
import itertools
import math
import random
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, Self

import torch
import torch.distributed as dist
from msgspec.structs import replace
from transformers import TrainerCallback

from rollout import EngineUnavailable, InvalidRequest, InvalidState, RolloutError, Sample, SamplingParams, SyncReport
from rollout.distributed.trainer_group import TrainerGroup, trainer_group_of
from rollout.protocol.options import EngineOptions
from rollout.protocol.outputs import Completion
from rollout.sync.sources.fsdp import is_dtensor, model_ranks
from rollout.worker.hardware import free_bytes
from trainer_bridge.client import RolloutClient
from trainer_bridge.trl.settings import engine_options, sampling_params

_TRAINING_COPIES = 3  # of each trained parameter: its gradient, and Adam's two moments


def _trained_bytes(model: torch.nn.Module) -> int:
    """Returns the size of this process's part of the parameters that are trained."""
    trained: list[Any] = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return sum(parameter.to_local().nbytes if is_dtensor(parameter) else parameter.nbytes for parameter in trained)


class Backend(TrainerCallback):
    """Stands in for TRL's vLLM backend. The training thread of every process calls it.

    It owns a co-located engine if it was given no client, and it knows which step's weights the engine has.
    `client` is the engine, once there is one, and `last_sync` is the report of the latest sync.
    """

    def __init__(self, trainer: Any, client: RolloutClient | None, options: dict[str, Any], with_masks: bool) -> None:
        if client is not None and (options or not isinstance(client, RolloutClient)):
            raise InvalidRequest("Give a RolloutClient, or else options for a co-located engine")
        if trainer.is_deepspeed_enabled and trainer.accelerator.state.deepspeed_plugin.zero_stage == 3:
            raise InvalidRequest("DeepSpeed ZeRO-3 parameters cannot be synced. Use FSDP, or ZeRO stage 1 or 2")
        sampling_params(trainer, with_masks)  # refuses bad settings before training starts
        self.client = client
        self.last_sync: SyncReport | None = None
        self._owns_client = client is None
        self._trainer = trainer
        self._with_masks = with_masks
        self._options = engine_options(trainer) | options
        self._timeout = EngineOptions.parse("", **self._options).timeout
        self._group = dist.group.WORLD if trainer.accelerator.num_processes > 1 else None
        self._sleeps = trainer.args.vllm_enable_sleep_mode
        self._asleep = False
        self._synced_step: int | None = None  # None if the engine may not have the trainer's weights
        self._epoch = 0  # the engine's, after that sync
        self._phase: tuple[int, bool] | None = None  # the step, and whether the model is training
        self._calls_in_phase = 0
        trainer.add_callback(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Stops a co-located engine. A client that was given stays open."""
        if self.client and self._owns_client:
            self.client.close()

    def sync_weights(self) -> None:
        """Leaves the engine awake, with the trainer's weights and its step as their version."""
        step = self._trainer.state.global_step
        self._synced_step = None
        if self.client is None:
            self._launch()
        self._wake(weights_only=True)
        self._trainer.accelerator.wait_for_everyone()
        self.last_sync = self._engine.update_weights(self._trainer.model, version=step, group=self._group)
        self._wake(weights_only=False)
        self._epoch = self._by_lead(lambda: self._engine.status().epoch, int)
        self._synced_step = step

    def generate(
        self, prompts: list[list[int]], images: Any, num_generations: int, profiler: Any = None
    ) -> tuple[Any, ...]:
        """Answers as TRL's vLLM backend does. TRL has already repeated each prompt `num_generations` times."""
        if images and any(images):
            raise InvalidRequest("The engine takes no images: a multimodal model runs on text alone")
        with profiler or contextlib.nullcontext():
            completions = self.complete(prompts)
        logprobs = [[[logprob] for logprob in each.logprobs] for each in completions]
        has_masks = sampling_params(self._trainer, self._with_masks).returns_mask
        masks = [list(each.sampling_mask or ()) for each in completions] if has_masks else None
        return prompts, [each.token_ids for each in completions], logprobs, None, masks

    def complete(self, prompts: list[list[int]]) -> list[Completion]:
        """Returns one completion for each of this process's prompts, from the trainer's present weights."""
        if self._synced_step != self._trainer.state.global_step:
            self.sync_weights()
        self._wake(weights_only=False)
        params = self._next_params()
        parallelism = self._trainer.accelerator.parallelism_config
        trainer_tp_size = parallelism.tp_size if parallelism else 1  # those ranks have one batch between them
        with self._together() as trainer_group:
            batches = trainer_group.each(lambda: prompts, list[list[int]])[::trainer_tp_size]
            all_prompts = list(itertools.chain(*batches))
            try:
                completions = trainer_group.by_lead(lambda: self._sample(all_prompts, params), list[Completion])
            except (InvalidState, EngineUnavailable):  # it may have restarted, so the next call syncs afresh
                self._synced_step = None
                raise
        earlier_batches = batches[: trainer_group.rank // trainer_tp_size]
        start = sum(map(len, earlier_batches))
        return list(completions[start : start + len(prompts)])

    def sleep(self) -> None:
        """Puts the engine to sleep, if it sleeps during training. TRL calls this after each rollout."""
        if self._sleeps and self.client and not self._asleep:
            discard = not hasattr(self._trainer.model, "peft_config")  # an adapter's base would have to be sent again
            self._by_lead(lambda: self._engine.sleep(discard_weights=discard), None)
            self._asleep = True
            if discard:
                self._synced_step = None

    def on_train_begin(self, *arguments: Any, **state: Any) -> None:
        if self._group and not self._trainer.is_deepspeed_enabled and not model_ranks(self._trainer.model_wrapped):
            raise InvalidState(
                "The model is neither in DDP nor sharded, so each process would train weights of its own. "
                "transformers leaves it so after evaluate() before train(): use eval_on_start=True in its place"
            )
        self.on_train_end()

    def on_train_end(self, *arguments: Any, **state: Any) -> None:
        """Forgets the last sync: outside the loop, loading a checkpoint changes the weights but not the step."""
        self._synced_step = None
        self._phase = None

    on_evaluate = on_predict = on_train_end

    @property
    def llm(self) -> SimpleNamespace:
        """Where TRL's tool loop reads the context length, as it would from a co-located vLLM."""
        model_config = SimpleNamespace(max_model_len=self._intended_length)
        return SimpleNamespace(llm_engine=SimpleNamespace(model_config=model_config))

    @property
    def _intended_length(self) -> float:
        """The context length at which the user expects samples to be cut."""
        positions = getattr(self._trainer.model.config.get_text_config(), "max_position_embeddings", math.inf)
        return self._trainer.args.vllm_max_model_length or positions

    @property
    def _engine(self) -> RolloutClient:
        assert self.client
        return self.client

    def _launch(self) -> None:
        """Starts a co-located engine. It will sleep unless it and the optimizer leave half of the free memory."""
        model = self._trainer.model
        accelerator = self._trainer.accelerator
        torch.cuda.empty_cache()
        accelerator.wait_for_everyone()
        before = free_bytes(accelerator.device, 1)
        with accelerator.autocast():  # from which `launch` takes the dtype
            self.client = RolloutClient.launch(model, group=self._group, **self._options)
        for_activations = free_bytes(accelerator.device, 1) - _TRAINING_COPIES * _trained_bytes(model)
        is_tight = for_activations < before / 2
        with self._together() as trainer_group:
            self._sleeps |= any(trainer_group.each(lambda: is_tight, bool))

    def _wake(self, weights_only: bool) -> None:
        if self._asleep:
            torch.cuda.empty_cache()
            self._by_lead(lambda: self._engine.wake(weights_only), None)
            self._asleep = weights_only

    def _next_params(self) -> SamplingParams:
        """Returns params whose seed follows from the place in the run, so a resumed run draws the same samples."""
        phase = (self._trainer.state.global_step, self._trainer.model.training)
        self._calls_in_phase = self._calls_in_phase + 1 if phase == self._phase else 0
        self._phase = phase
        params = sampling_params(self._trainer, self._with_masks)
        rng = random.Random(f"{params.seed} {phase} {self._calls_in_phase}")
        return replace(params, seed=rng.getrandbits(63))

    def _sample(self, prompts: list[list[int]], params: SamplingParams) -> list[Sample]:
        """Generates on the lead rank, and raises unless every sample is whole and from this step's weights."""
        samples = self._engine.generate(prompts, params)
        status = self._engine.status()
        versions = {version for sample in samples for version in sample.weight_versions}
        if status.epoch != self._epoch or versions - {self._synced_step}:
            raise InvalidState(
                f"The engine no longer has the weights of step {self._synced_step}, and drew from versions "
                f"{sorted(versions)}. Something else has synced to it or restarted it"
            )
        for sample in samples:
            if sample.finish_reason in ("error", "abort"):
                raise RolloutError(f"Prompt {sample.prompt_index} failed: {sample.error or 'it was aborted'}")
            is_cut = sample.finish_reason == "length" and len(sample.token_ids) != params.max_tokens
            if is_cut and status.max_model_len < self._intended_length:
                raise InvalidRequest(
                    f"The engine's max_model_len of {status.max_model_len} cut a sample short of "
                    "max_completion_length. Raise it, or accept such cuts by setting vllm_max_model_length to it"
                )
        return samples

    @contextlib.contextmanager
    def _together(self) -> Iterator[TrainerGroup]:
        accelerator = self._trainer.accelerator
        accelerator.wait_for_everyone()  # a process may be long in its tools or rewards, which is no fault
        trainer_group = trainer_group_of(list(range(accelerator.num_processes)))
        with trainer_group.working(self._timeout):
            yield trainer_group

    def _by_lead(self, job: Callable[[], Any], kind: Any) -> Any:
        with self._together() as trainer_group:
            return trainer_group.by_lead(job, kind)
