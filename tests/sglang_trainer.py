"""A trainer written for SGLang, with only requests and torch. Run it as: URL RANKS WEIGHTS.pt"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import requests
import torch
import torch.distributed as dist

TIMEOUT = timedelta(seconds=30)


class Trainer:
    def __init__(self, url):
        self.url, self.pool = url, ThreadPoolExecutor(8)

    def post(self, route, **body):
        return requests.post(self.url + route, json=body, timeout=60)

    def get(self, route):
        return requests.get(self.url + route, timeout=60)

    def call(self, route, **body):
        response = self.post(route, **body)
        assert response.status_code == 200, response.text
        return response.json()

    def generate(self, input_ids, **sampling):
        return self.call("/generate", input_ids=input_ids, sampling_params=sampling, return_logprob=True)

    def join(self, ranks=1, name="trainer"):
        """Through torch's own helper, as SGLang's trainers do, so the store's prefixes are torch's."""
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False, timeout=TIMEOUT)
        place = {"master_address": "127.0.0.1", "master_port": store.port, "rank_offset": 1, "world_size": 1 + ranks}
        joining = self.pool.submit(self.call, "/init_weights_update_group", **place, group_name=name, backend="gloo")
        self.name, (self.group, _) = (
            name,
            dist.distributed_c10d._new_process_group_helper(
                1 + ranks, 0, [], dist.Backend("gloo"), dist.PrefixStore(name, store), name, timeout=TIMEOUT
            ),
        )
        dist.distributed_c10d._world.pg_group_ranks[self.group] = {rank: rank for rank in range(1 + ranks)}
        joining.result()

    def leave(self):
        self.post("/destroy_weights_update_group", group_name=self.name)
        dist.destroy_process_group(self.group)

    def send(self, bucket, **settings):
        """One bucket of named tensors. Returns the response."""
        tensors = list(bucket.values())
        dtypes, shapes = [str(t.dtype).removeprefix("torch.") for t in tensors], [t.shape for t in tensors]
        body = {"names": list(bucket), "dtypes": dtypes, "shapes": shapes, "group_name": self.name} | settings
        response = self.pool.submit(self.post, "/update_weights_from_distributed", **body)
        if settings.get("load_format") == "flattened_bucket":
            tensors = [torch.cat([tensor.flatten().view(torch.uint8) for tensor in tensors])]
        for tensor in tensors:
            dist.broadcast(tensor, src=0, group=self.group)
        return response.result()


def buckets(weights, size=6):
    names = list(weights)
    return [{name: weights[name] for name in names[at : at + size]} for at in range(0, len(names), size)]


def main(url, ranks, path):
    trainer, prompts = Trainer(url), [[5, 6, 7], list(range(10, 80))]
    sampling = {"max_new_tokens": 12, "temperature": 0.8, "top_k": 20, "ignore_eos": True, "n": 2}
    trainer.join(int(ranks))
    before = trainer.generate(prompts, **sampling)
    running = trainer.pool.submit(trainer.generate, prompts, **sampling | {"max_new_tokens": 4000})
    while trainer.get("/get_load").json()[0]["num_tokens"] < 1000:  # so that a late replica has begun too
        assert not running.done(), running.result()
    trainer.call("/pause_generation", mode="retract")
    trainer.get("/flush_cache").raise_for_status()
    for bucket in buckets(torch.load(path)):
        trainer.send(bucket, weight_version="step-1", flush_cache=False).raise_for_status()
    trainer.call("/continue_generation")
    after = trainer.generate(prompts, **sampling)  # it queues behind the others, which so get new tokens first
    trainer.call("/abort_request", abort_all=True)
    results = {"before": before, "across": running.result(), "after": after}
    trainer.leave()
    print(json.dumps({"prompts": prompts, **results}))


if __name__ == "__main__":
    main(*sys.argv[1:])
