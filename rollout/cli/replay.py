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
_TOKENS = 256
# The mean logprob gap that rounding explains, and the fraction of the tokens that it may push out of top-k or top-p.
_CPU_LIMITS = (1e-4, 0.02)
_GPU_LIMITS = (0.05, 0.2)


async def replay_difference(
    engine: Running, info: ModelInfo, params: SamplingParams, rows: Iterable[dict[str, Any]]
) -> str | None:
    """Describes how the engine's logprobs differ from those in `rows`, or gives None if they agree."""
    with_tokens = itertools.islice((row for row in rows if row["token_ids"]), _SAMPLES)
    places = [(row, position) for row in with_tokens for position in range(len(row["token_ids"]))]
    places = places[:: len(places) // _TOKENS + 1]
    if not places:
        return None
    # Each token is scored alone, since LongRoPE's frequencies depend on the length that the sample had then.
    sequences = [(row["prompt_ids"] + row["token_ids"][:at], [row["token_ids"][at]]) for row, at in places]
    if max(max(prompt_ids + token_ids) for prompt_ids, token_ids in sequences) >= info.vocab_size:
        return "they have tokens that this model lacks"

    collector = SampleCollector()
    async for event in engine.generate(score_command(sequences, params, None)):
        collector.add(event)
    scores = scores_of(collector.samples)
    gaps = [abs(score.logprobs[0] - row["logprobs"][at]) for score, (row, at) in zip(scores, places, strict=True)]
    finite_gaps = list(filter(math.isfinite, gaps))
    most_gap, most_cut = _CPU_LIMITS if info.device == "cpu" else _GPU_LIMITS
    num_cut = len(gaps) - len(finite_gaps)
    if num_cut > most_cut * len(gaps):
        return f"this model could not have drawn {num_cut} of {len(gaps)} tokens"
    if (gap := statistics.fmean(finite_gaps)) > most_gap:
        return f"their logprobs differ from this model's by {gap:.2g} on average"
    return None
