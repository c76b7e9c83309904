"""Carries a model's tables of integers, such as DeepSeek-V4's experts of each token, among its weights.

A weight is floating-point, so each integer travels and is stored as its four 16-bit words, which float32 holds exactly.
"""

import torch
from torch import Tensor

WORDS = 4


def to_words(integers: Tensor) -> Tensor:
    """Turns integers of any shape into float32 of [*shape, WORDS]."""
    return integers.long().unsqueeze(-1).contiguous().view(torch.int16).float()


def from_words(words: Tensor) -> Tensor:
    """Turns [*shape, WORDS] back into int64."""
    return words.to(torch.int16).view(torch.int64).squeeze(-1)
