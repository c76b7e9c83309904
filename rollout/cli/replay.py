"""Tells whether stored samples came from the model that an engine serves, by scoring some of their tokens."""

import itertools
import math
import statistics
from collections.abc import Iterable
from typing import Any

from rollout.client.arguments import score_command
from rollout.client.collector import SampleCollector
from rollout.frontend.startup import Running
from rollout.protocol.outputs import ModelInfo
from rollout.protocol.sampling_params import SamplingParams
from rollout.protocol.scoring import scores_of

_SAMPLES = 16
_TOKENS = 256  # of each sample
# The mean logprob gap that rounding explains, and the fraction of the tokens that it may push out of top-k or top-p.
_CPU_LIMITS = (1e-4, 0.02)
_GPU_LIMITS = (0.05, 0.2)


async def replay_difference(
    engine: Running, info: ModelInfo, params: SamplingParams, rows: Iterable[dict[str, Any]]
) -> str | None:
    """Describes how the engine's logprobs differ from those in `rows`, or gives None if they agree."""
    chosen = list(itertools.islice((row for row in rows if row["token_ids"]), _SAMPLES))
    if not chosen:
        return None
    sequences = [(row["prompt_ids"], row["token_ids"][:_TOKENS]) for row in chosen]
    if max(max(prompt_ids + token_ids) for prompt_ids, token_ids in sequences) >= info.vocab_size:
        return "they have tokens that this model lacks"

    collector = SampleCollector()
    async for event in engine.generate(score_command(sequences, params, None)):
        collector.add(event)
    gaps = [
        abs(scored - stored)
        for score, row in zip(scores_of(collector.samples), chosen, strict=True)
        for scored, stored in zip(score.logprobs, row["logprobs"][:_TOKENS], strict=True)
    ]
    finite_gaps = list(filter(math.isfinite, gaps))
    most_gap, most_cut = _CPU_LIMITS if info.device == "cpu" else _GPU_LIMITS
    num_cut = len(gaps) - len(finite_gaps)
    if num_cut > most_cut * len(gaps):
        return f"this model could not have drawn {num_cut} of {len(gaps)} tokens"
    if (gap := statistics.fmean(finite_gaps)) > most_gap:
        return f"their logprobs differ from this model's by {gap:.2g} on average"
    return None
