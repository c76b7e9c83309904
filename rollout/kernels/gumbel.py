"""The noise of a draw, which is the Gumbel-max trick in two rounds.

Among some weights, the largest `weight / -log(uniform)` wins with a probability in proportion to its weight. Two
similar distributions that share the noise nearly always have the same winner, which is why a draft token is accepted.

Noise for every token would be slow. So token t is in bin t % NUM_BINS. The first round draws a bin by its total weight,
with the bin's number as the index of its noise. The second draws one of its tokens, with NUM_BINS + t as the index.
"""

import numpy as np

NUM_BINS = 512

# SplitMix64's constants.
GAMMA = np.uint64(0x9E3779B97F4A7C15)
FIRST_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)
SECOND_MULTIPLIER = np.uint64(0x94D049BB133111EB)


def uniform(key: np.ndarray, index: np.ndarray) -> np.ndarray:
    """Returns a number strictly between 0 and 1, by SplitMix64. Both arguments are uint64, and scalars under Numba."""
    state = key + index * GAMMA
    state = (state ^ state >> np.uint64(30)) * FIRST_MULTIPLIER
    state = (state ^ state >> np.uint64(27)) * SECOND_MULTIPLIER
    bits = state ^ state >> np.uint64(31)
    return ((bits >> np.uint64(12)) + 0.5) * 2.0**-52


def noise_keys(seeds: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Returns for each seed and position a `Draw.NOISE_KEY` that depends on those two alone."""
    # Scaled like this, a uniform number is a whole one that float64 holds exactly.
    stream = uniform(seeds, np.ones(1, np.uint64)) * 2.0**53
    return uniform(stream.astype(np.uint64), positions.astype(np.uint64)) * 2.0**53
