"""Trainers that the tests run as processes of their own."""

import sys

from rollout import SyncError
from trainer_bridge import RolloutClient


def stop_midway(url, transport):
    import torch

    with RolloutClient(url) as client:
        try:
            with client.sync(transport=transport, partial=True) as sync:
                sync.put("model.norm.weight", torch.zeros(48))
                sync._send_bucket()
                print("midway", flush=True)
                input()
        except SyncError as error:
            print(error)


def ddp(url, transport):
    import torch
    import torch.distributed as dist
    from support import assert_serves, tiny_model

    dist.init_process_group("gloo")
    model = tiny_model(seed=3)
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(wrapped.parameters(), lr=0.1)
    with RolloutClient(url) as client:
        for _ in range(2):
            ids = torch.arange(10)[None] + dist.get_rank()
            wrapped(ids, labels=ids).loss.backward()
            optimizer.step()
            client.update_weights(wrapped, transport=transport)
            assert_serves(client, model)
    dist.destroy_process_group()


def launch(folder):
    with RolloutClient.launch(folder, device="cpu"):
        print("launched", flush=True)
        input()


if __name__ == "__main__":
    globals()[sys.argv[1].replace("-", "_")](*sys.argv[2:])
