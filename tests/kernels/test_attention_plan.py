"""The GPU's attention plan, which is made on the host and needs no Triton."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from rollout.kernels.batch import PAGE_TOKENS, HostBatch
from rollout.kernels.cuda.attention_plan import Item, max_states_of_a_row, plan_attention, positions_read
from rollout.kernels.cuda.attention_tiles import plan_config, tiles_for
from rollout.kernels.specs import AttentionSpec

QWEN3_8B = AttentionSpec(32, 8, 128)
GQA_8 = AttentionSpec(32, 4, 128)
H100_SMS = 132


def config_for(spec, deterministic=False, num_sms=H100_SMS):
    return plan_config(spec, tiles_for(spec, torch.bfloat16, deterministic), num_sms)


def step_of(sequences):
    """Makes a step from (length, new rows, tokens in common with the sequence before) for each sequence."""
    num_pages = max(length for length, _, _ in sequences) // PAGE_TOKENS + 1
    table = np.arange(len(sequences) * num_pages, dtype=np.int32).reshape(-1, num_pages)
    for slot, (_, _, common) in enumerate(sequences[1:], 1):
        table[slot, : common // PAGE_TOKENS] = table[slot - 1, : common // PAGE_TOKENS]
    positions = np.concatenate([np.arange(length - rows, length) for length, rows, _ in sequences])
    slots = np.repeat(np.arange(len(sequences)), [rows for _, rows, _ in sequences])
    return HostBatch(positions.astype(np.int32), slots.astype(np.int32), table)


def unique_positions(host):
    filled = {}
    for slot, position in zip(host.slots, host.positions, strict=True):
        for index, page in enumerate(host.page_table[slot, : position // PAGE_TOKENS + 1]):
            filled[page] = max(filled.get(page, 0), min(PAGE_TOKENS, position + 1 - index * PAGE_TOKENS))
    return sum(filled.values())


def random_step(rng):
    sequences = []
    depths = [0, *(rng.randrange(4000) >> rng.randrange(4) for _ in range(3))]
    for _ in range(rng.randint(1, 30)):
        length = 1 + (rng.randrange(6000) >> rng.choice([0, 0, 1, 5]))
        rows = min(length, rng.choice([1, 1, 1, 1, 2, 5, 17, 70]))
        sequences.append((length, rows, rng.choice(depths)))
    host = step_of(sequences)
    host.page_table[rng.randrange(len(sequences)), 0] = -1  # the same later page does not make a shared prefix
    return host


def check_row(host, row, pieces, num_states, is_merged, window, config):
    """Checks the items that hold a row, given in the order of their launches."""
    position = host.positions[row]
    in_order = sorted(pieces, key=lambda piece: piece[Item.START])
    first_visible = max(0, position + 1 - window)
    covered = first_visible
    for before, piece in zip([None, *in_order], in_order, strict=False):
        assert piece[Item.START] <= covered and (before is None or before[Item.STOP] <= piece[Item.START])
        covered = max(covered, piece[Item.STOP])
    assert in_order[-1][Item.STOP] > position
    for _, _, start, stop, slot, *_ in pieces:
        pages = slice(start // PAGE_TOKENS, min(stop - 1, position) // PAGE_TOKENS + 1)
        assert (host.page_table[slot, pages] == host.page_table[host.slots[row], pages]).all()
        # The sequence whose table is read has given back no page that this row can see.
        assert host.positions[host.slots == slot].min() <= position

    states = [piece[Item.STATE] for piece in pieces if not piece[Item.IS_FINAL]]
    assert set(states) == set(range(num_states))
    assert [piece[Item.IS_FINAL] for piece in in_order] == [0] * (len(pieces) - 1) + [not is_merged]
    if not config.fixed_split:
        if not is_merged and num_states:  # its last item merges states, which an earlier launch must have left
            assert [piece[Item.IS_NARROW] for piece in in_order] == [0] * num_states + [1]
            assert in_order[-1][Item.STATE] == num_states
        assert len(states) == num_states
        return
    assert max(1, num_states) == position // config.fixed_split + 1
    for before, piece in zip([None, *in_order], in_order, strict=False):
        assert piece[Item.STATE] == piece[Item.START] // config.fixed_split
        assert piece[Item.STATE] == (piece[Item.STOP] - 1) // config.fixed_split
        assert piece[Item.START] % config.sharing.stop_multiple == 0
        if piece[Item.START] % config.fixed_split:  # it resumes a state, which an earlier launch must have left
            assert piece[Item.IS_NARROW] and not before[Item.IS_NARROW]


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_every_row_covers_each_of_its_positions_once_within_the_buffers(seed, deterministic):
    rng = random.Random(seed)
    for _ in range(40):
        spec = rng.choice([QWEN3_8B, GQA_8, AttentionSpec(7, 1, 64), AttentionSpec(2, 2, 64), AttentionSpec(80, 1, 64)])
        spec = replace(spec, sliding_window=rng.choice([0, 0, 5, 128, 1000]))
        config = config_for(spec, deterministic, num_sms=rng.choice([1, 8, H100_SMS]))
        config = config._replace(max_states=max_states_of_a_row(6000) + rng.choice([0, 100, 10**6]))
        host = random_step(rng)
        next_row = 0
        for wide, narrow, first_states, merged_rows in plan_attention(host, config):
            assert first_states[next_row] == 0 and first_states[-1] <= config.max_states
            assert len(wide) + len(narrow) <= config.max_states + 2 * len(host.slots)
            assert (wide[:, Item.NUM_ROWS] <= config.sharing.tile_rows).all() and not wide[:, Item.IS_NARROW].any()
            assert (narrow[:, Item.NUM_ROWS] <= config.narrow_rows).all() and narrow[:, Item.IS_NARROW].all()
            pieces = {row: [] for row in range(next_row, len(first_states) - 1)}
            for item in wide.tolist() + narrow.tolist():
                rows = range(item[Item.FIRST_ROW], item[Item.FIRST_ROW] + item[Item.NUM_ROWS])
                assert item[Item.START] < item[Item.STOP] <= host.positions[rows[-1]] + 1  # only what is written
                for row in rows:
                    pieces[row].append(item)
            for row, its_pieces in pieces.items():
                num_states = first_states[row + 1] - first_states[row]
                check_row(host, row, its_pieces, num_states, row in merged_rows, spec.sliding_window or 2**30, config)
            next_row = len(first_states) - 1
        assert next_row == len(host.slots)


@pytest.mark.parametrize(("spec", "deterministic"), [(QWEN3_8B, False), (GQA_8, False), (QWEN3_8B, True)], ids=str)
def test_episodes_read_their_system_prompt_and_their_task_together(spec, deterministic):
    rng = random.Random(0)
    host = step_of([(10240 + rng.randrange(3000), 1, 10240 if index % 8 else 2048) for index in range(64)])
    assert positions_read(plan_attention(host, config_for(spec, deterministic))) <= 1.05 * unique_positions(host)


@pytest.mark.parametrize(("spec", "deterministic"), [(GQA_8, False), (QWEN3_8B, True)], ids=str)
def test_sixteen_siblings_read_their_prompt_once_behind_a_short_header(spec, deterministic):
    host = step_of([(1100, 1, 1023 if index % 16 else 64) for index in range(256)])
    assert positions_read(plan_attention(host, config_for(spec, deterministic))) == 16 * 992 + 256 * 108


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("num_rows", [1, 4, 17, 100])
def test_few_rows_on_a_long_context_fill_the_gpu_with_even_splits(num_rows, deterministic):
    ((wide, narrow, *_),) = plan_attention(step_of([(32768, num_rows, 0)]), config_for(QWEN3_8B, deterministic))
    for items in filter(len, (wide, narrow)):
        lengths = items[:, Item.STOP] - items[:, Item.START]
        assert len(items) * QWEN3_8B.num_kv_heads >= 0.9 * H100_SMS
        assert lengths.min() >= 0.75 * lengths.max()


def test_a_decode_step_of_groups_leaves_nothing_to_the_last_launch():
    host = step_of([(1500, 1, 1023 if index % 16 else 0) for index in range(256)])
    ((wide, _, _, merged_rows),) = plan_attention(host, config_for(QWEN3_8B))
    assert len(wide) and not len(merged_rows)


def test_a_sliding_window_reads_only_the_pages_that_it_sees():
    host = step_of([(9000, 1, 8192 if index % 16 else 0) for index in range(64)])
    rounds = plan_attention(host, config_for(replace(QWEN3_8B, sliding_window=1024)))
    assert positions_read(rounds) == 4 * (8192 - 7968) + 64 * (9000 - 8192)


def test_a_long_prefill_is_neither_split_nor_merged():
    ((wide, narrow, first_states, _),) = plan_attention(step_of([(8192, 8192, 0)]), config_for(QWEN3_8B))
    assert len(wide) == 8192 * 4 // 128 and not len(narrow) and not first_states.any()
