"""What follows from a model's declarations when its layers are not all alike."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout.kernels.reference import ReferenceOps
from rollout.kernels.specs import AttentionSpec
from rollout.models.config import LayerSpec, ModelConfig
from rollout.models.decoder import model_of
from rollout.models.sharding import shard_of, usable_tp_sizes
from rollout.protocol.errors import StartupError
from rollout.scheduler.config import SchedulerConfig
from rollout.weights.layout import Layout
from rollout.worker.kv_cache import KVCache, PageLayout

OPS = ReferenceOps(torch.device("cpu"), torch.float32, torch.float32)
FULL = AttentionSpec(num_heads=4, num_kv_heads=2, head_dim=8)
WINDOWED = replace(FULL, sliding_window=16)
WIDE = AttentionSpec(num_heads=6, num_kv_heads=2, head_dim=16)


def config_of(*specs):
    return ModelConfig(
        implementation="llama",
        vocab_size=32,
        hidden_size=16,
        intermediate_size=24,
        layers=tuple(LayerSpec(spec) for spec in specs),
        max_positions=64,
        dtype=torch.float32,
        eos_ids=[],
        transformers_config=None,
    )


def model_with(*specs, tp_size=1):
    config = config_of(*specs)
    return model_of(config, shard_of(config, 0, tp_size))


def test_layers_with_equal_pages_share_one_block():
    blocks = PageLayout(model_with(FULL, WIDE, WINDOWED), OPS).blocks(num_pages=5)
    assert [shape for shape, _ in blocks] == [(2, 5, 32 * 2 * 2 * 8), (1, 5, 32 * 2 * 2 * 16)]


def test_a_page_is_copied_in_every_layer_and_nothing_else_changes():
    model = model_with(FULL, WIDE, WINDOWED)
    cache = KVCache(model, OPS, SchedulerConfig(32, 4, 64, 1, 64))
    for tensor in cache.memory.tensors:
        tensor.uniform_()
    expected = {name: cache.by_name[name][[0, 3, 2, 3]] for name in model.kv_caches}
    cache.copy_pages([(3, 1)])
    assert len(expected) == 3
    torch.testing.assert_close(cache.by_name, expected, rtol=0, atol=0)


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from([8, 16, 24]), st.sampled_from([0, 16, 40])), min_size=1, max_size=9))
def test_layers_overlap_only_where_their_groups_use_one_page(layers):
    model = model_with(*(replace(FULL, head_dim=head_dim, sliding_window=window) for head_dim, window in layers))
    windows = (0, *model.cache_groups.windows)
    cache = KVCache(model, OPS, SchedulerConfig(32, len(windows), 64, 1, 64, windows=windows[1:]))
    pages = []
    for name, spec in model.kv_caches.items():
        group = spec.cache_group
        assert windows[group] in (0, spec.sliding_window)
        pages.append(cache.by_name[name][group * cache.page_factors[group]])  # group g holds the pool's page g
        assert pages[-1].shape == (OPS.page_values(spec),)
    for index, page in enumerate(pages):
        page.fill_(index + 1)
    assert all((page == index + 1).all() for index, page in enumerate(pages))


def test_a_rank_runs_each_distinct_spec_with_its_own_heads():
    model = model_with(FULL, WIDE, FULL, WINDOWED, tp_size=2)
    assert model.attention_specs == (
        AttentionSpec(2, 1, 8),
        AttentionSpec(3, 1, 16),
        AttentionSpec(2, 1, 8, sliding_window=16),
    )
    assert model.buffers["qkv"].width == (3 + 2) * 16


def test_a_tp_size_must_split_every_layer():
    assert usable_tp_sizes(config_of(FULL)) == [1, 2, 4]
    assert usable_tp_sizes(config_of(FULL, WIDE)) == [1, 2]
    with pytest.raises(StartupError, match="tp_size=4 cannot split 6 query and 2 KV heads"):
        shard_of(config_of(FULL, WIDE), 0, 4)


def test_an_empty_range_of_columns_keeps_none():
    layout = Layout()
    layout.add("down_proj", "down_proj.weight", (4, 6), columns=range(3, 3))
    assert len(layout.places["down_proj.weight"].columns) == 0
    assert layout.parameters["down_proj"] == (4, 0)
