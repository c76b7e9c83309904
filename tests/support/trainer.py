"""Trainers that the tests run as processes of their own."""

import json
import os
import sys
import time
from concurrent.futures import Future
from types import SimpleNamespace

from rollout import RolloutError, SyncError
from trainer_bridge import RolloutClient


def stop_midway(url, transport):
    import torch

    with RolloutClient(url) as client:
        try:
            with client.sync(transport=transport, partial=True) as sync:
                sync.put("model.norm.weight", torch.zeros(48))
                sync._writer.send_bucket()
                sync._writer.wait_until_stored()
                print("midway", flush=True)
                input()
                if transport == "broadcast":  # with no answer to this bucket, the group's failure comes first
                    sync._writer.sender._caller = SimpleNamespace(submit=lambda put: Future())
                    sync.put("model.layers.0.input_layernorm.weight", torch.zeros(48))
        except SyncError as error:
            print(error)


def ddp(url, transport):
    import torch
    import torch.distributed as dist

    from support import assert_serves, tiny_model

    dist.init_process_group("gloo")
    model = tiny_model(seed=3)
    wrapped = torch.nn.parallel.DistributedDataParallel(torch.compile(model, backend="eager"))
    optimizer = torch.optim.SGD(wrapped.parameters(), lr=0.1)
    with RolloutClient(url) as client:
        for _ in range(2):
            ids = torch.arange(10)[None] + dist.get_rank()
            wrapped(ids, labels=ids).loss.backward()
            optimizer.step()
            client.update_weights(wrapped, transport=transport)
            assert_serves(client, model)
    dist.destroy_process_group()


def sharded(engines, styles):
    """After a real step, each way of sharding must land the weights that torch itself gathers."""
    import torch.distributed as dist

    from support import WIDE, assert_serves
    from support.sharded_models import train_and_gather, wrapped

    dist.init_process_group("gloo")
    for url in engines.split():
        with RolloutClient(url.split(",")) as client:
            for style in styles.split():
                model, expected = wrapped(style, **WIDE), None
                for transport in ("ipc", "broadcast", "http"):
                    whole = train_and_gather(model, style, **WIDE)
                    assert client.update_weights(model, transport=transport).verified
                    landed = client.status().fingerprint
                    assert landed != expected, "the step changed nothing"
                    dist.barrier()
                    if not dist.get_rank():
                        assert_serves(client, whole, prompts=[[5, 6, 7]])
                        client.update_weights(whole, transport="http")
                    dist.barrier()
                    assert landed == (expected := client.status().fingerprint), (url, style, transport)
    dist.destroy_process_group()


def measure_gather(urls):
    """Prints the bytes that this rank's collectives carried in one sync, and the most in any one of them."""
    import torch.distributed as dist

    from rollout.distributed.trainer_group import DistributedTrainerGroup
    from support import WIDE
    from support.sharded_models import wrapped

    def measured_all_reduce(trainer_group, values):
        sizes.append(values.nbytes)
        all_reduce(trainer_group, values)

    sizes = []
    all_reduce = DistributedTrainerGroup.all_reduce
    DistributedTrainerGroup.all_reduce = measured_all_reduce
    dist.init_process_group("gloo")
    with RolloutClient(urls.split(",")) as client:
        client.update_weights(wrapped("fsdp2", **WIDE), transport="broadcast")
    print(sum(sizes), max(sizes))
    dist.destroy_process_group()


def lose_a_rank(url, victim, phase, fate):
    """The survivor prints how long it waited, and its error."""
    import torch.distributed as dist

    from support import WIDE
    from support.sharded_models import wrapped

    def reach(place):
        if (place, dist.get_rank()) == (phase, int(victim)):
            os.kill(os.getpid(), int(fate))

    def pairs():
        for index, pair in enumerate(model.named_parameters()):
            reach({0: "begin", 1: "put"}.get(index))
            yield pair
        reach("commit")

    dist.init_process_group("gloo")
    with RolloutClient(url, timeout=4) as client:
        client.update_weights(model := wrapped("fsdp2", **WIDE), version=50)
        for parameter in model.parameters():
            parameter.data.mul_(2)
        time.sleep(0.3 * (dist.get_rank() != int(victim)))  # so that a victim at `begin` is lost before the call
        started = time.monotonic()
        try:
            client.update_weights(pairs())
        except SyncError as error:
            print(json.dumps([time.monotonic() - started, str(error)]), flush=True)
    os._exit(0)  # torch's own group cannot be shut down without its peer


def launch_sharded():
    import torch.distributed as dist

    from support import assert_serves
    from support.sharded_models import train_and_gather, wrapped

    dist.init_process_group("gloo")
    with RolloutClient.launch(model := wrapped("fsdp2"), tp_size=2) as client:
        whole = train_and_gather(model, "fsdp2")
        assert client.update_weights(model).transport == "ipc"
        assert_serves(client, whole)
        dist.barrier()
    dist.destroy_process_group()


def sharded_parts():
    """Packed experts and fused projections under FSDP and FSDP2, then an adapter on them."""
    import torch.distributed as dist

    from support import assert_serves
    from support.adapters import adapted, trained_bytes
    from support.families import build
    from support.sharded_models import sharded

    dist.init_process_group("gloo")
    on_experts = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    # A fused weight's lora_A goes with each of its parts.
    num_repeats = {"phi3": 2 * 3, "qwen3_5_text": 2 * 2}
    for family, settings in {"qwen2_moe": on_experts, "gpt_oss": on_experts, "phi3": {}, "qwen3_5_text": {}}.items():
        with RolloutClient.launch(sharded(build(family, 1), "fsdp2"), tp_size=2) as client:
            for seed, style in enumerate(("fsdp2", "fsdp1-lora")):
                client.update_weights(sharded(build(family, seed), style))
                whole, own = (adapted(build(family, seed), **settings) for _ in range(2))
                report = client.update_weights(sharded(own, style))
                assert report.bytes == trained_bytes(whole) + num_repeats.get(family, 0) * 4 * 48 * 4
                assert_serves(client, whole)
                dist.barrier()
    dist.destroy_process_group()


def sharded_multimodal():
    """A multimodal model under FSDP2, and with an adapter under FSDP."""
    import torch.distributed as dist

    from support import assert_serves
    from support.adapters import adapted
    from support.multimodal import tiny_llava
    from support.sharded_models import sharded

    dist.init_process_group("gloo")
    with RolloutClient.launch(sharded(tiny_llava(), "fsdp2")) as client:
        assert_serves(client, tiny_llava())
        dist.barrier()
        whole, own = (adapted(tiny_llava(1), target_modules="all-linear") for _ in range(2))
        client.update_weights(sharded(own, "fsdp1-lora"))
        assert_serves(client, whole)
        dist.barrier()
    dist.destroy_process_group()


def from_afar(url, folder):
    """Chats, broadcasts new weights and chats again. Then it waits for a long call to fail, and prints why."""
    from transformers import AutoModelForCausalLM

    from support import LONG, assert_serves, train_step

    model, chat = AutoModelForCausalLM.from_pretrained(folder), [[{"role": "user", "content": "Name a river."}]]
    with RolloutClient(url) as client:
        train_step(model, assert_serves(client, model, prompts=chat))
        assert client.update_weights(model).transport == "broadcast"
        assert assert_serves(client, model, prompts=chat)[0].weight_versions[0] == 1
        try:
            tokens = client.stream(chat, LONG)
            print("generating", flush=True)
            list(tokens)
        except RolloutError as error:
            print(error)


def launch(folder):
    with RolloutClient.launch(folder, device="cpu"):
        print("launched", flush=True)
        input()


if __name__ == "__main__":
    globals()[sys.argv[1].replace("-", "_")](*sys.argv[2:])
