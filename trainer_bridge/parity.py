"""Whether the engine samples from the model that is being trained."""

import random
from dataclasses import dataclass
from typing import Any

import torch
from msgspec.structs import replace

from rollout import SamplingParams
from rollout.api.arguments import Prompts
from rollout.api.blocking import BlockingApi
from trainer_bridge.batches import padded, token_logprobs


@dataclass(frozen=True)
class Parity:
    """Absolute differences between the engine's logprobs and the trainer's."""

    mean: float
    max: float
    tokens: int
    versions: list[int]  # of the weights that drew them


def check_parity(
    engine: BlockingApi, model: Any, prompts: Prompts | None = None, params: SamplingParams | None = None
) -> Parity:
    """Samples from the engine and scores the samples with `model`, without dropout. The default prompts are random."""
    if prompts is None:
        rng, vocabulary = random.Random(0), range(engine.status().vocab_size)
        prompts = [rng.choices(vocabulary, k=length) for length in (4, 8, 16, 32)]
    params = replace(params or SamplingParams(max_tokens=16, ignore_eos=True, seed=0), return_sampling_mask=True)
    batch = padded(engine.generate(prompts, params), next(model.parameters()).device)
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            gaps = (token_logprobs(model.eval(), batch, params) - batch.logprobs)[batch.loss_mask].abs()
    finally:
        for module, training in modes.items():
            module.training = training
    versions = batch.weight_versions[batch.loss_mask].unique().tolist()
    return Parity(gaps.mean().item(), gaps.max().item(), len(gaps), versions)
