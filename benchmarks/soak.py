"""Syncs a tiny model over and over while thousands of HTTP requests wait on a small KV pool.

Fails if a request or a token is lost, if a logprob is untrue to its version, or if memory or descriptors grow.
"""

import argparse
import asyncio
import random
import re
import statistics
import sys
import time
from collections import Counter

import aiohttp
import psutil
import tokenizers
import torch
from msgspec.structs import replace
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from rollout import Adapter, SamplingParams, SyncError
from trainer_bridge import AsyncRolloutClient

VOCAB_SIZE = 256
NUM_READINGS = 20
REFERENCE = "reference"  # a snapshot, which is taken again now and then
REQUESTS_PER_AGENT = 20
CHAT_APIS = [("/chat/completions", "messages"), ("/messages", "messages"), ("/responses", "input")]
TURN_PARAMS = SamplingParams(max_tokens=20, ignore_eos=True)
SLACK = {"MB": 16, "descriptors": 16, "threads": 8}  # what the last quarter may have above the second


def tiny_model(seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = AutoConfig.for_model("llama", vocab_size=VOCAB_SIZE, initializer_range=0.15, **sizes)
    return AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


def byte_tokenizer():
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({letter: id for id, letter in enumerate(letters)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    template = "{% for message in messages %}{{ message.content }};{% endfor %}"
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>", chat_template=template)


def constrained(params, rng):
    """Adds one of many grammars. The logprobs stay those of the plain model, unless it adds a penalty too."""
    return replace(
        params,
        regex=f"[a-{rng.choice('hijklmnop')}]{{0,{rng.randint(200, 300)}}}",
        stop_token_ids=[0],
        min_tokens=params.max_tokens,
        presence_penalty=rng.choice([0, 1]),
        unfiltered_logprobs=True,
        return_entropy=True,
    )


def in_flight_policy(version):
    if version % 400 == 13:
        return "abort"
    if version % 400 == 17:
        return "wait"
    return "keep" if version % 4 == 0 else "recompute"


class Soak:
    """Sends the requests and the syncs, on one event loop, and counts and checks what comes back."""

    def __init__(self, client, models):
        self.client = client
        self.models = models  # version v has the weights of models[v % len(models)]
        self.counts = Counter()
        self.keep_versions = set()  # synced with in_flight="keep", so their samples may read older KV
        self.num_aborts_begun = 0
        self.num_aborts_ended = 0
        self.is_over = False

    async def ask_until_over(self, rng):
        while not self.is_over:
            prompt = [rng.randrange(4)] * rng.randrange(40) + rng.choices(range(VOCAB_SIZE), k=4)
            policy = REFERENCE if rng.random() < 0.1 else None
            params = SamplingParams(n=rng.randint(1, 2), max_tokens=rng.randint(1, 200), ignore_eos=True, policy=policy)
            if rng.random() < 0.1:
                params = constrained(params, rng)
            num_earlier_aborts = self.num_aborts_ended
            samples = await self.client.generate([prompt], params)
            assert [sample.prompt_ids for sample in samples] == [prompt] * params.n
            for sample in samples:
                is_complete = (sample.finish_reason, len(sample.token_ids)) == ("length", params.max_tokens)
                met_an_abort = self.num_aborts_begun > num_earlier_aborts and not policy
                assert is_complete or (sample.finish_reason == "abort" and met_an_abort), sample
                assert sample.weight_versions == sorted(sample.weight_versions)
                self.counts["tokens"] += len(sample.token_ids)
                self.counts["aborted samples"] += 0 if is_complete else 1
                versions = set(sample.weight_versions)
                if params.regex:
                    assert re.fullmatch(params.regex, sample.text) and len(sample.entropy) == len(sample.text), sample
                    self.counts["constrained samples"] += 1
                if (
                    is_complete
                    and rng.random() < 0.02
                    and (policy or not versions & self.keep_versions)
                    and not params.has_penalties
                ):
                    self.check_logprobs(prompt, sample, sample.weight_versions)
                    self.counts["samples compared with transformers"] += 1
            if rng.random() < 0.1:
                await self.score(prompt, rng.choices(range(VOCAB_SIZE), k=params.max_tokens))
            self.counts["requests"] += 1

    async def score(self, prompt, token_ids):
        """Checks a score against its one version. No sync may abort it, or leave it older KV."""
        (score,) = await self.client.score([(prompt, token_ids)])
        assert score.token_ids == token_ids
        self.check_logprobs(prompt, score, [score.weight_version] * len(token_ids))
        self.counts["scores compared with transformers"] += 1

    async def record_until_over(self, rng, http):
        """Records agents of two turns, each over one of the APIs. Another recording is left to expire each time."""
        while not self.is_over:
            path, field = rng.choice(CHAT_APIS)
            num_earlier_aborts = self.num_aborts_ended
            await self.post(http, f"{self.client.url}/recordings/open", self.client.api_key, {"expires_after": 1})
            async with self.client.record(TURN_PARAMS) as recording:
                messages = []
                for _ in range(2):
                    messages.append({"role": "user", "content": str(rng.randrange(100))})
                    while await self.post(http, recording.base_url + path, recording.api_key, {field: messages}) != 200:
                        assert self.num_aborts_begun > num_earlier_aborts
                        self.counts["aborted turns"] += 1
                    (episode,) = await recording.episodes()
                    messages = episode.messages
            assert sum(episode.loss_mask) == 2 * TURN_PARAMS.max_tokens
            self.counts["tokens"] += sum(episode.loss_mask)
            self.counts["recordings"] += 1
            if rng.random() < 0.2 and not set(episode.weight_versions) & self.keep_versions:
                self.check_logprobs(episode.prompt_ids, episode, episode.weight_versions)

    async def post(self, http, url, key, body):
        async with http.post(url, json=body, headers={"Authorization": f"Bearer {key}"}) as response:
            assert response.status in (200, 409), await response.text()
            return response.status

    def check_logprobs(self, prompt, output, weight_versions):
        ids = torch.tensor([prompt + output.token_ids])
        start = len(prompt) - 1
        truth = torch.stack([model(ids).logits[0, start:-1].log_softmax(-1) for model in self.models])
        drawn_by = torch.tensor(weight_versions) % len(self.models)
        gaps = truth[drawn_by, range(len(drawn_by)), output.token_ids] - torch.tensor(output.logprobs)
        assert gaps[torch.tensor(weight_versions) >= 0].abs().max() < 1e-3, output

    async def sync(self, version):
        """Syncs one version. The transport changes every fifth sync, and a failed sync comes before every tenth."""
        model = self.models[version % len(self.models)]
        transport = ("ipc", "broadcast", "http")[version // 5 % 3]
        in_flight = in_flight_policy(version)
        if version % 10 == 2:
            try:
                await self.client.update_weights(iter(list(model.state_dict().items())[:5]), transport=transport)
            except SyncError:
                self.counts["failed syncs"] += 1
            else:
                raise AssertionError("Part of the weights was taken for the whole")
        if in_flight == "keep":
            self.keep_versions.add(version)
        if in_flight == "abort":
            self.num_aborts_begun += 1
        report = await self.client.update_weights(model, in_flight=in_flight, transport=transport)
        self.num_aborts_ended = self.num_aborts_begun
        assert (report.version, report.verified) == (version, True)
        self.counts["syncs"] += 1
        await self.change_named_policies(version)

    async def change_named_policies(self, version):
        """Replaces an adapter by one of a new name, as some trainers do, and every seventh time the snapshot."""
        layer = "model.layers.0.self_attn.q_proj"
        rank = 1 + version % 3
        factors = {f"{layer}.lora_A.weight": torch.randn(rank, 64), f"{layer}.lora_B.weight": torch.randn(64, rank)}
        await self.client.update_weights(Adapter(factors, {"lora_alpha": 1}), policy=f"adapter {version}")
        if version > 1:
            await self.client.drop_policy(f"adapter {version - 1}")
        if version % 7 == 0:
            assert (await self.client.snapshot(REFERENCE)).version == version


def usage(process):
    return {"MB": process.memory_info().rss / 1e6, "descriptors": process.num_fds(), "threads": process.num_threads()}


def growth(readings, name):
    """Returns the last quarter's median less the second's. The first warms up, and connections come and go."""
    values = [reading[name] for reading in readings]
    quarter = len(readings) // 4
    return statistics.median(values[-quarter:]) - statistics.median(values[quarter : 2 * quarter])


async def soak(syncs, requests, **options):
    """Runs the soak, and returns each process's readings of `usage`."""
    models = [tiny_model(seed) for seed in range(3)]
    started = time.monotonic()
    async with (
        AsyncRolloutClient.launch(models[0], tokenizer=byte_tokenizer(), **options) as client,
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()) as http,
        asyncio.TaskGroup() as tasks,
    ):
        (frontend,) = psutil.Process().children()
        ranks = {f"rank {rank}": each for rank, each in enumerate(sorted(frontend.children(), key=lambda p: p.pid))}
        processes = {"trainer": psutil.Process(), "frontend": frontend} | ranks
        run = Soak(client, models)
        readings = {name: [] for name in processes}
        await client.snapshot(REFERENCE)
        await client.pause()
        askers = [tasks.create_task(run.ask_until_over(random.Random(seed))) for seed in range(requests)]
        agents = range(requests // REQUESTS_PER_AGENT)
        askers += [tasks.create_task(run.record_until_over(random.Random(seed), http)) for seed in agents]
        async with asyncio.timeout(120):
            while (await client.status()).waiting < requests or frontend.num_fds() < requests:
                await asyncio.sleep(0.1)
        await client.resume()

        print("Each process has its resident MB, descriptors and threads.")
        print(f"{'sync':>5}{'seconds':>9}{'answered':>10}{'queued':>8}", *(f"{name:>17}" for name in processes))
        for version in range(1, syncs + 1):
            await run.sync(version)
            if version % max(1, syncs // NUM_READINGS) == 0:
                for name, process in processes.items():
                    readings[name].append(usage(process))
                cells = ("{MB:>8.1f}{descriptors:>6}{threads:>3}".format(**each[-1]) for each in readings.values())
                answered = run.counts["requests"]
                queued = (await client.status()).waiting
                print(f"{version:>5}{time.monotonic() - started:>9.0f}{answered:>10}{queued:>8}", *cells, flush=True)
        run.is_over = True
        await asyncio.wait_for(asyncio.gather(*askers), 300)
        status = await client.status()

    assert (status.running, status.waiting, status.kv_tokens_used) == (0, 0, 0), status
    unseen_tokens = status.generated_tokens - run.counts["tokens"]
    assert 0 <= unseen_tokens <= run.counts["aborted turns"] * TURN_PARAMS.max_tokens, (status, run.counts)
    counts = ", ".join(f"{count} {name}" for name, count in run.counts.items())
    print(f"Nothing was lost: {counts}, {status.preemptions} preemptions.")
    return readings


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in {"--syncs": 1000, "--requests": 2000, "--kv-cache-tokens": 2048, "--tp-size": 1}.items():
        parser.add_argument(flag, type=int, default=default)
    flags = parser.parse_args()
    if flags.syncs < NUM_READINGS:
        parser.error(f"--syncs must be at least {NUM_READINGS}")
    torch.set_num_threads(1)
    grown = []
    for process, readings in asyncio.run(soak(**vars(flags), device="cpu", threads=1)).items():
        changes = {name: growth(readings, name) for name in SLACK}
        print(f"{process}, from the second quarter to the last:", *(f"{v:+.1f} {name}" for name, v in changes.items()))
        grown += [f"{process} ({name})" for name, change in changes.items() if change > SLACK[name]]
    if grown:
        sys.exit(f"Grew: {', '.join(grown)}")


if __name__ == "__main__":
    main()
