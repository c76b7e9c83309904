"""Families with recurrent states or cache groups in CUDA graphs on a simulated GPU, against transformers.

One rank runs in this process, which saves an engine's start and its self-check.
"""

from types import SimpleNamespace

import pytest
import torch
from support import VOCAB, gaps, saved
from support.families import build

from rollout import SamplingParams
from rollout.kernels.backends import ops_for
from rollout.models.decoder import model_of
from rollout.models.registry import read_config
from rollout.models.sharding import shard_of
from rollout.protocol.options import EngineOptions
from rollout.protocol.worker import Request
from rollout.scheduler.scheduler import Scheduler
from rollout.weights.store import WeightStore
from rollout.worker.memory_plan import plan_memory
from rollout.worker.model_runner import ModelRunner

pytestmark = [pytest.mark.gpu_sim, pytest.mark.timeout(900)]

OPTIONS = EngineOptions(model="", max_running=4, kv_cache_tokens=256, staging=False)
PROMPT = [(7 * index) % VOCAB for index in range(35)]  # just beyond a page, so the window of 4 leaves the first one
CHANGES = {
    "gemma4_text": {"sliding_window": 4, "num_hidden_layers": 3, "num_kv_shared_layers": 0}
    | {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"]},
    "gpt_oss": {"sliding_window": 4},
    "qwen3_5_moe_text": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
}


def runner_of(reference, folder):
    config = read_config(saved(reference, folder), trust_remote_code=False)
    ops = ops_for("auto", torch.device("cuda", 0), torch.float32, 1, deterministic=False)
    model = model_of(config, shard_of(config, 0, 1))
    store = WeightStore(model.layout, ops, may_round=False, staging=False)
    transaction = store.begin(staged=False)
    for name, tensor in reference.state_dict().items():
        transaction.write_whole(name, tensor.cuda())
    store.commit()
    limits = plan_memory(OPTIONS, config, ops, 8 << 30).limits
    return ModelRunner(model, ops, limits, store, None), limits


@pytest.mark.parametrize("family", CHANGES)
def test_padded_graphs_touch_only_the_states_and_pages_of_their_rows(family, tmp_path):
    reference = build(family, **CHANGES[family])
    runner, limits = runner_of(reference, tmp_path)
    assert limits.states or limits.windows
    prompt = PROMPT if limits.windows else PROMPT[:6]
    for tensor in runner.kv_memory.tensors:
        tensor.fill_(torch.nan)

    scheduler = Scheduler(limits)
    for index, length in enumerate([1, 2, 2, 3]):
        params = SamplingParams(max_tokens=length)
        scheduler.add([Request(index, prompt, params, [index], [[]], set(), streamed=False)])
    finished = []
    step_sizes = set()
    while step := scheduler.plan():
        step_sizes.add(len(step.tokens))
        runner.launch(step)
        finished += scheduler.accept(runner.collect(), 0, 0.01)[1].deltas

    assert 3 in step_sizes and len(finished) == 4  # three rows are padded to four
    for delta in finished:
        sample = SimpleNamespace(prompt_ids=prompt, token_ids=delta.token_ids, logprobs=delta.logprobs)
        assert gaps(reference, sample).max() < 1e-3
