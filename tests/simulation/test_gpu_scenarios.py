"""Whole engines on simulated GPUs, with the Triton kernels and graphs, against transformers."""

import peft
import pytest
import torch
import torch.distributed as dist
from msgspec.structs import replace
from support import assert_serves, free_port, gaps, generating, saved, serving, tiny_model
from support.adapters import adapted
from support.sglang_trainer import TIMEOUT, Trainer

from rollout import Engine, SamplingParams, SyncError
from trainer_bridge import RolloutClient

pytestmark = [pytest.mark.gpu_sim, pytest.mark.timeout(900)]

PROMPTS = [[5, 6, 7]]  # too long for a graph, so the prefill is launched eagerly and the decode steps are replayed
PARAMS = SamplingParams(n=2, max_tokens=3, seed=0, top_logprobs=2, top_p=0.9, repetition_penalty=1.1)
OPTIONS = {"max_running": 2, "kv_cache_tokens": 8192, "timeout": 600}  # each size of graph takes seconds to warm up


def moe_model(seed):
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 21}
    return tiny_model("qwen2_moe", seed, num_hidden_layers=1, shared_expert_intermediate_size=30, **experts)


def with_lora(model):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=6, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


def dense_model(seed):
    return tiny_model(seed=seed, num_hidden_layers=1).bfloat16()


def weights_on(gpu, model):
    return {name: tensor.cuda(gpu) for name, tensor in model.state_dict().items()}


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    """A float32 MoE model on GPUs 0 and 1."""
    with Engine(saved(moe_model(0), tmp_path_factory.mktemp("moe")), tp_size=2, **OPTIONS) as engine:
        assert engine.status().device == "cuda"
        assert_serves(engine, moe_model(0), PARAMS, PROMPTS)
        yield engine


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    """A client of a server with a bfloat16 model on GPU 1, which is not the current device of a new thread."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    folder = saved(dense_model(0), tmp_path_factory.mktemp("dense"))
    with serving(folder, "--device", "cuda:1", *flags) as server, RolloutClient(server.url) as client:
        yield client


def assert_serves_dense(engine, seed):
    params = SamplingParams(n=2, max_tokens=2, seed=0)  # with no top-p, whose edge moves with rounding
    assert_serves(engine, dense_model(seed).float(), params, PROMPTS, tolerance=0.05)


def test_the_graphs_of_two_ranks_serve_synced_weights_after_a_sleep(two_ranks):
    assert two_ranks.update_weights(weights_on(0, moe_model(1))).transport == "ipc"
    two_ranks.sleep()
    two_ranks.wake()
    assert_serves(two_ranks, moe_model(1), PARAMS, PROMPTS)


def test_two_ranks_take_a_lora_model_by_nccl_and_capture_their_graphs_again(two_ranks):
    assert two_ranks.update_weights(with_lora(moe_model(2)).cuda(2), transport="broadcast").verified
    assert_serves(two_ranks, with_lora(moe_model(2)), PARAMS, PROMPTS)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_one_graph_serves_two_adapters_and_then_one_that_has_replaced_the_first(two_ranks):
    two_ranks.update_weights(live := with_lora(moe_model(2)))
    for seed in (0, 1):
        two_ranks.update_weights(critic := adapted(moe_model(2), seed), policy="critic")
        samples = two_ranks.generate(2 * PROMPTS, [replace(PARAMS, n=1, policy=name) for name in (None, "critic")])
        assert max(gaps(live, samples[0], PARAMS).max(), gaps(critic, samples[1], PARAMS).max()) < 1e-3


@pytest.mark.parametrize(
    ("seed", "transport", "gpu"), [(1, "ipc", 1), (2, "ipc", 0), (3, "broadcast", 0), (4, "http", 0)]
)
def test_weights_that_are_still_being_made_on_the_trainers_stream_arrive(one_rank, seed, transport, gpu):
    with torch.cuda.stream(torch.cuda.Stream(gpu)):
        weights = {name: tensor * 1 for name, tensor in weights_on(gpu, dense_model(seed)).items()}
        assert one_rank.update_weights(weights, transport=transport).verified
    assert_serves_dense(one_rank, seed)


def test_a_lone_rank_unmaps_its_weights_only_once_their_offload_has_finished(one_rank):
    one_rank.update_weights(weights_on(1, dense_model(8)))  # while the trainer's current device is GPU 0
    one_rank.sleep()
    one_rank.wake()
    assert_serves_dense(one_rank, 8)


def test_discarded_weights_come_back_by_nccl_after_two_refused_syncs(one_rank):
    one_rank.sleep(discard_weights=True)
    one_rank.wake(weights_only=True)
    with pytest.raises(SyncError, match="shares a GPU"):
        one_rank.update_weights(weights_on(1, dense_model(5)), transport="broadcast")
    weights = weights_on(0, dense_model(5))
    with pytest.raises(SyncError, match="Missing"):
        one_rank.update_weights(iter(list(weights.items())[:5]), transport="broadcast")
    one_rank.update_weights(weights, transport="broadcast")
    one_rank.wake()
    assert_serves_dense(one_rank, 5)


def test_a_staged_sync_does_not_race_with_running_steps(one_rank):
    with generating(one_rank, PROMPTS, SamplingParams(max_tokens=4000, ignore_eos=True, seed=1)):
        assert one_rank.update_weights(weights_on(1, dense_model(6)), in_flight="keep").staged
    assert_serves_dense(one_rank, 6)


def test_a_trainer_written_for_sglang_updates_the_weights_by_nccl(one_rank):
    trainer = Trainer(one_rank.url)
    port = free_port()
    place = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": 2}
    joining = trainer.pool.submit(trainer.call, "/init_weights_update_group", **place, group_name="g", backend="nccl")
    store, _, _ = next(dist.rendezvous(f"tcp://127.0.0.1:{port}", 0, 2, timeout=TIMEOUT))
    for prefix in ("g", "g/", "cuda/"):  # the trainer adds the first, and torch the others
        store = dist.PrefixStore(prefix, store)
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = TIMEOUT
    group = dist.ProcessGroupNCCL(store, 0, 2, options)
    joining.result()

    weights = weights_on(0, dense_model(7))
    shapes = [tensor.shape for tensor in weights.values()]
    bucket = {"names": list(weights), "dtypes": ["bfloat16"] * len(weights), "shapes": shapes, "group_name": "g"}
    trainer.call("/pause_generation")
    updating = trainer.pool.submit(trainer.call, "/update_weights_from_distributed", **bucket)
    for tensor in weights.values():
        group.broadcast([tensor], dist.BroadcastOptions())
    updating.result()
    trainer.call("/continue_generation")
    trainer.call("/destroy_weights_update_group", group_name="g")
    assert_serves_dense(one_rank, 7)
