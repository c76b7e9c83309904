"""The cutoff search of the sampling kernels on rows that defeat its shortcuts, and the packing of sampling masks."""

import math

import numpy as np
import pytest
import torch
from support import TRITON_DEVICE
from support.kernel_helpers import CPU, buffer

from rollout.kernels.backends import ops_for
from rollout.kernels.batch import RowCount
from rollout.kernels.cpu.masks import ids_in_bitmap
from rollout.kernels.packed_masks import HEAD_WORDS, LISTED_IDS, packed_words
from rollout.kernels.reference import ReferenceOps
from rollout.kernels.specs import Draw, SamplerTables

LANES = 4096
VOCAB_SIZE = 5 * LANES + 77


def kept_by(ops, logits, top_k, top_p):
    """Returns which tokens of one row of logits the filters keep."""
    settings = {Draw.TEMPERATURE: 1, Draw.TOP_K: top_k, Draw.TOP_P: top_p, Draw.PENALTY: 1, Draw.KEEP_LOGPROBS: 1}
    draws = torch.tensor([[settings.get(column, 0) for column in Draw]], dtype=torch.float64, device=ops.device)
    draws[:, Draw.FORCED] = -1
    row = buffer(ops, logits[None])
    tables = SamplerTables.zeros(*row.shape, ops.device)
    token = torch.zeros(1, dtype=torch.int32, device=ops.device)
    ops.sample(RowCount(ops.device, 1), row, draws, tables, token, *torch.zeros(2, 1, device=ops.device))
    return row[0].cpu() > -math.inf


def zipf(exponent, vocab_size=VOCAB_SIZE):
    """Returns logits whose probabilities fall with their rank as those of a language model do."""
    return -exponent * torch.arange(1.0, vocab_size + 1).log()[torch.randperm(vocab_size)]


def best_in_one_lane():
    logits = torch.randn(VOCAB_SIZE)
    logits[5::LANES] = torch.tensor([12.0, 11.5, 13.0, 12.5, 11.0, 11.5])
    return logits


ROWS = {
    "peaked": lambda: zipf(2),
    "long-tailed": lambda: zipf(1.1),
    "flat": lambda: torch.randn(VOCAB_SIZE) * 0.1,
    "tied": lambda: (torch.randn(VOCAB_SIZE) * 2).round(),
    "all equal": lambda: torch.zeros(VOCAB_SIZE),
    "best in one lane": best_in_one_lane,
}


@pytest.mark.parametrize("kind", ROWS)
def test_the_kept_tokens_are_those_that_a_sort_keeps(tuned, kind):
    ops = tuned()
    logits = ROWS[kind]()
    ordered = logits.double().sort(descending=True).values
    for top_k, top_p in [(4, 1), (3000, 1), (0, 0.6), (0, 0.97), (5, 0.8), (15000, 0.9)]:
        survivors = ordered[ordered >= ordered[top_k - 1]]
        cumulative = survivors.softmax(0).cumsum(0)[:-1]
        # Weights are float32, so the edge of the nucleus is known only to within their rounding.
        edges = [survivors[(cumulative < top_p + slack).sum()] for slack in (-1e-6, 1e-6)]
        if top_p == 1:
            edges = [survivors[-1]]
        kept = kept_by(ops, logits, top_k, top_p)
        assert any(kept.equal(logits >= edge) for edge in edges), (top_k, top_p)


@pytest.mark.triton
@pytest.mark.skipif(TRITON_DEVICE != CPU, reason="only the interpreter can count loads")
@pytest.mark.parametrize(("top_k", "top_p"), [(50, 1), (0, 0.95), (20, 0.95)])
def test_top_k_and_top_p_take_one_more_pass_over_the_logits(monkeypatch, top_k, top_p):
    from triton.runtime.interpreter import InterpreterBuilder

    load = InterpreterBuilder.create_masked_load
    loaded = []

    def counted_load(builder, pointers, mask, *arguments):
        loaded.append(np.count_nonzero(mask.data))
        return load(builder, pointers, mask, *arguments)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", counted_load)
    torch.manual_seed(0)
    kept_by(ops_for("triton", CPU, torch.float32, 1, False), zipf(1.6), top_k, top_p)
    assert sum(loaded) // VOCAB_SIZE == 4  # for the peak, the candidates, the draw, and the logprobs that show the mask


@pytest.mark.parametrize("vocab_size", [5, 2 * LANES + 45])
def test_a_packed_mask_lists_its_first_ids_and_has_a_bit_for_each(tuned, vocab_size):
    tuned_ops = tuned()
    counts = [min(count, vocab_size) for count in (1, LISTED_IDS, LISTED_IDS + 1, 0, vocab_size)]
    masks = [torch.randperm(vocab_size)[:count].sort().values for count in counts]
    logprobs = torch.full((len(masks), vocab_size), -math.inf)
    for row, ids in zip(logprobs, masks, strict=True):
        row[ids] = -1e30
    rows = [4, 0, 2, 1, 3, 0]
    for ops in (tuned_ops, ReferenceOps(CPU, torch.float32, torch.float32)):
        out = torch.zeros(len(rows), packed_words(vocab_size), dtype=torch.int32, device=ops.device)
        ops.pack_masks(buffer(ops, logprobs), torch.tensor(rows, device=ops.device), out)
        for row, packed in zip(rows, out.cpu().numpy(), strict=True):
            ids = masks[row].tolist()
            assert packed[:HEAD_WORDS].tolist() == [len(ids), *ids, *[0] * LISTED_IDS][:HEAD_WORDS]
            assert ids_in_bitmap(packed[HEAD_WORDS:], len(ids)).tolist() == ids
