"""Syncs a tiny model over and over while thousands of HTTP requests wait on a small KV pool.

Fails if a request or a token is lost, if a logprob is untrue to its version, or if memory or descriptors grow.
"""

import argparse
import asyncio
import random
import statistics
import sys
import time
from collections import Counter

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rollout import SamplingParams, SyncError
from trainer_bridge import AsyncRolloutClient

VOCABULARY, READINGS = 256, 20
SLACK = {"MB": 16, "descriptors": 16, "threads": 4}  # what the last quarter may have above the second


def tiny_model(seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = AutoConfig.for_model("llama", vocab_size=VOCABULARY, initializer_range=0.15, **sizes)
    return AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


class Soak:
    def __init__(self, client, models):
        self.client, self.models, self.counts = client, models, Counter()
        self.kept, self.aborts, self.is_aborting, self.is_over = set(), 0, False, False

    async def ask_until_over(self, rng):
        while not self.is_over:
            prompt = [rng.randrange(4)] * rng.randrange(40) + rng.choices(range(VOCABULARY), k=4)
            params = SamplingParams(n=rng.randint(1, 2), max_tokens=rng.randint(1, 200), ignore_eos=True)
            aborts = self.aborts - self.is_aborting
            samples = await self.client.generate([prompt], params)
            assert [sample.prompt_ids for sample in samples] == [prompt] * params.n
            for sample in samples:
                is_whole = (sample.finish_reason, len(sample.token_ids)) == ("length", params.max_tokens)
                assert is_whole or (sample.finish_reason == "abort" and self.aborts > aborts), sample
                assert sample.weight_versions == sorted(sample.weight_versions)
                self.counts.update({"tokens": len(sample.token_ids), "aborted samples": not is_whole})
                versions = set(sample.weight_versions)
                if is_whole and rng.random() < 0.02 and not versions & self.kept:
                    self.check_logprobs(sample)
            self.counts["requests"] += 1

    def check_logprobs(self, sample):
        ids, start = torch.tensor([sample.prompt_ids + sample.token_ids]), len(sample.prompt_ids) - 1
        truth = torch.stack([model(ids).logits[0, start:-1].log_softmax(-1) for model in self.models])
        drawn_by = torch.tensor(sample.weight_versions) % len(self.models)
        gaps = truth[drawn_by, range(len(drawn_by)), sample.token_ids] - torch.tensor(sample.logprobs)
        assert gaps.abs().max() < 1e-3, sample
        self.counts["samples compared with transformers"] += 1

    async def sync(self, version):
        """A new link every fifth sync, and a failed sync before every tenth."""
        model, transport = self.models[version % len(self.models)], ("ipc", "broadcast", "http")[version // 5 % 3]
        mode = {13: "abort", 17: "wait"}.get(version % 400, "recompute" if version % 4 else "keep")
        if version % 10 == 2:
            try:
                await self.client.update_weights(iter(list(model.state_dict().items())[:5]), transport=transport)
            except SyncError:
                self.counts["failed syncs"] += 1
            else:
                raise AssertionError("Part of the weights was taken for the whole")
        if mode == "keep":
            self.kept.add(version)
        self.is_aborting, self.aborts = mode == "abort", self.aborts + (mode == "abort")
        report = await self.client.update_weights(model, in_flight=mode, transport=transport)
        self.is_aborting = False
        assert (report.version, report.verified) == (version, True)
        self.counts["syncs"] += 1


def usage(process):
    return {"MB": process.memory_info().rss / 1e6, "descriptors": process.num_fds(), "threads": process.num_threads()}


def growth(readings, name):
    """The first quarter warms up. Medians, since connections come and go."""
    values, quarter = [reading[name] for reading in readings], len(readings) // 4
    return statistics.median(values[-quarter:]) - statistics.median(values[quarter : 2 * quarter])


async def soak(syncs, requests, **options):
    models, started = [tiny_model(seed) for seed in range(3)], time.monotonic()
    async with AsyncRolloutClient.launch(models[0], **options) as client, asyncio.TaskGroup() as tasks:
        (front,) = psutil.Process().children()
        ranks = {f"rank {rank}": each for rank, each in enumerate(sorted(front.children(), key=lambda p: p.pid))}
        processes, run = {"trainer": psutil.Process(), "front": front} | ranks, Soak(client, models)
        readings = {name: [] for name in processes}
        await client.pause()
        askers = [tasks.create_task(run.ask_until_over(random.Random(seed))) for seed in range(requests)]
        async with asyncio.timeout(120):
            while (await client.status()).waiting < requests or front.num_fds() < requests:
                await asyncio.sleep(0.1)
        await client.resume()

        print("Each process has its resident MB, descriptors and threads.")
        print(f"{'sync':>5}{'seconds':>9}{'answered':>10}{'queued':>8}", *(f"{name:>17}" for name in processes))
        for version in range(1, syncs + 1):
            await run.sync(version)
            if version % max(1, syncs // READINGS) == 0:
                for name, process in processes.items():
                    readings[name].append(usage(process))
                cells = ("{MB:>8.1f}{descriptors:>6}{threads:>3}".format(**each[-1]) for each in readings.values())
                answered, queued = run.counts["requests"], (await client.status()).waiting
                print(f"{version:>5}{time.monotonic() - started:>9.0f}{answered:>10}{queued:>8}", *cells, flush=True)
        run.is_over = True
        await asyncio.wait_for(asyncio.gather(*askers), 300)
        status = await client.status()

    assert (status.running, status.waiting, status.kv_tokens_used) == (0, 0, 0), status
    assert status.generated_tokens == run.counts["tokens"], (status, run.counts)
    counts = ", ".join(f"{count} {name}" for name, count in run.counts.items())
    print(f"Nothing was lost: {counts}, {status.preemptions} preemptions.")
    return readings


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in {"--syncs": 1000, "--requests": 2000, "--kv-cache-tokens": 2048, "--tp-size": 1}.items():
        parser.add_argument(flag, type=int, default=default)
    flags = parser.parse_args()
    if flags.syncs < READINGS:
        parser.error(f"--syncs must be at least {READINGS}")
    torch.set_num_threads(1)
    grown = []
    for process, readings in asyncio.run(soak(**vars(flags), device="cpu", threads=1)).items():
        changes = {name: growth(readings, name) for name in SLACK}
        print(f"{process}, from the second quarter to the last:", *(f"{v:+.1f} {name}" for name, v in changes.items()))
        grown += [f"{process} ({name})" for name, change in changes.items() if change > SLACK[name]]
    sys.exit(f"Grew: {', '.join(grown)}" if grown else None)


if __name__ == "__main__":
    main()
