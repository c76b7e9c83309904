"""Output tokens a second, ours and vLLM's in turns on the same requests. Each round has new prompts."""

import contextlib
import json
import statistics
import subprocess
import tempfile
from pathlib import Path

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from rollout import Engine
from rollout.bench import workloads
from rollout.bench.measure import tokens_per_second
from rollout.frontend.hub import folder_of
from rollout.frontend.tokenizer import Tokenizer

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
FORCED = {"ignore_eos": True}
ROUNDS = 3
TOPICS = ["rainbows", "a hash table", "bread", "the tides", "inflation", "a violin", "vaccines", "a glacier"]
QUESTIONS = ["Explain {} to a child.", "Give three facts about {}.", "Write a short poem about {}."]
CASES = {name: (name, FORCED) for name in workloads.SHAPES} | {  # a workload and sampling settings
    "chat": ("chat", {"ignore_eos": False}),
    "group, top-p 0.95": ("group", FORCED | {"top_p": 0.95}),
}
MODELS = {"135M": SMALL, "360M": LARGER, "MoE": None}  # they have the same tokenizer
MOE_FIELDS = {
    "hidden_size": 1024,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 384,
    "vocab_size": 49152,
}
COMPUTE = ("bfloat16", "float32")


def random_moe(folder):
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3_moe", head_dim=64, norm_topk_prob=True, **MOE_FIELDS)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMALL).save_pretrained(folder)
    return folder


def work_of(model, workload, round):
    """Returns one round's prompts and output lengths."""
    if workload != "chat":
        token_ids = workloads.corpus(Tokenizer(folder_of(model), trust_remote_code=False), vocab_size=0)
        return workloads.build(workloads.SHAPES[workload], token_ids, seed=round)
    tokenizer = AutoTokenizer.from_pretrained(model)
    chats = [[{"role": "user", "content": QUESTIONS[round].format(topic)}] for topic in TOPICS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    return [(prompt, 256) for prompt in prompts for _ in range(8)]


def warm_up_work(model):
    return [(prompt[:100], 4) for prompt, _ in work_of(model, "group", ROUNDS)]


@contextlib.contextmanager
def vllm(python, model, dtype, **options):
    """Yields a function from work to the rate and the first sample. Its processes are stopped between calls."""

    def rate(work, num_turns=1, **settings):
        first_samples = []  # the tokens and logprobs of each turn's

        def generate(turn):
            print(json.dumps([turn, settings, not first_samples]), file=process.stdin, flush=True)
            line = process.stdout.readline()
            if not line:
                raise ChildProcessError("vLLM has ended")
            answers, logprobs = json.loads(line)
            first_samples.append((answers[0], logprobs))
            return answers

        for member in processes:
            member.resume()
        result = workloads.rate_of(generate, work, num_turns)
        processes[:] = [process, *process.children(recursive=True)]
        for member in processes:
            member.suspend()
        return result, *first_samples[0]

    command = [python, Path(__file__).with_name("vllm_peer.py"), model, json.dumps({"dtype": dtype} | options)]
    processes = []
    process = psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    try:
        yield rate
    finally:
        for member in [*process.children(recursive=True), process]:
            member.kill()


def mean_error(logprobs, truth):
    return statistics.mean(abs(a - b) for a, b in zip(logprobs, truth, strict=True))


class Contest:
    """One model in vLLM, and in rollout with each `compute_dtype`."""

    def __init__(self, model, peer, stack):
        self.peer = peer
        self.engines = {name: stack.enter_context(Engine(model, device="cpu", compute_dtype=name)) for name in COMPUTE}
        warm_up = warm_up_work(SMALL)
        peer(warm_up, top_p=0.9)
        peer(warm_up)
        for engine in self.engines.values():
            tokens_per_second(engine, warm_up)

    def one_round(self, work, num_turns, settings):
        """Returns the rates, our ratios to vLLM's, and how far its first sample's logprobs are from float32 ones."""
        peer_rate, tokens, logprobs = self.peer(work, num_turns, **settings)
        scores = {name: engine.score([(work[0][0], tokens)])[0].logprobs for name, engine in self.engines.items()}
        result = {"vLLM": peer_rate, "vLLM error": mean_error(logprobs, scores["float32"])}
        result["bfloat16 error"] = mean_error(scores["bfloat16"], scores["float32"])
        for name, engine in self.engines.items():
            result[name] = tokens_per_second(engine, work, num_turns, **settings)
            result[f"{name} ratio"] = result[name] / peer_rate
        return result


def against_vllm(python, peer_dtype, num_rounds):
    """Yields each model's and case's name, and the medians of `one_round`."""
    for label, model in MODELS.items():
        with contextlib.ExitStack() as stack:
            model = model or random_moe(stack.enter_context(tempfile.TemporaryDirectory()))
            contest = Contest(model, stack.enter_context(vllm(python, model, peer_dtype)), stack)
            for name, (workload, settings) in CASES.items():
                works = (work_of(SMALL, workload, round) for round in range(num_rounds))
                num_turns = 1 if workload == "chat" else workloads.SHAPES[workload].num_turns
                rounds = [contest.one_round(work, num_turns, settings) for work in works]
                yield label, name, {key: statistics.median(each[key] for each in rounds) for key in rounds[0]}
