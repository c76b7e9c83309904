"""Tiny models, transformers as the source of truth, and real processes."""

import os
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import tokenizers
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from rollout import SamplingParams

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB, EOS = 211, 2
ROLLOUT = [sys.executable, "-m", "rollout"]
TRITON_DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
PROMPTS = [[5, 6, 7], [(7 * i + 3) % VOCAB for i in range(75)], [9] * 33]
LONG = SamplingParams(n=3, max_tokens=4000, ignore_eos=True, seed=1)
WIDE = {"vocab_size": 150_001, "hidden_size": 64}  # its embedding takes more buckets than a link has
TRAINER = [sys.executable, Path(__file__).with_name("trainer.py")]
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}


def tiny_model(family="llama", seed=0, **overrides):
    sizes = {"hidden_size": 48, "intermediate_size": 83, "num_hidden_layers": 2, "max_position_embeddings": 4096}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True}
    tokens = {"vocab_size": VOCAB, "eos_token_id": EOS, "bos_token_id": 1, "pad_token_id": None}
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **sizes | heads | tokens | overrides)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")  # which takes odd sizes
    with torch.no_grad():  # transformers starts biases at 0 and norms at 1, which would hide mistakes in both
        for name, parameter in model.named_parameters():
            parameter.normal_(1 if "norm" in name else 0, 0.15)
        for name, buffer in model.named_buffers():
            if name.endswith("correction_bias"):
                buffer.normal_(0, 0.15)
    return model.eval()


def saved(model, folder, **settings):
    model.save_pretrained(folder, **settings)
    return folder


def true_distributions(model, sample, params=None, allowed=None):
    """[tokens, vocabulary] logprobs that each token should have been drawn from, by transformers' own processors."""
    params, ids = params or SamplingParams(), torch.tensor([sample.prompt_ids + sample.token_ids])
    with torch.no_grad():
        logits = model(ids[:, :-1]).logits[0, len(sample.prompt_ids) - 1 :].float()
    for token, bias in (params.logit_bias or {}).items():
        logits[:, token] += bias
    if params.repetition_penalty != 1:
        penalise = transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty)
        logits = torch.cat([penalise(ids[:, : len(sample.prompt_ids) + i], row[None]) for i, row in enumerate(logits)])
    if params.presence_penalty or params.frequency_penalty:
        occurs = torch.nn.functional.one_hot(torch.tensor(sample.token_ids), logits.shape[1])
        counts = occurs.cumsum(0) - occurs
        logits = logits - params.frequency_penalty * counts - params.presence_penalty * (counts > 0)
    if allowed is not None:
        logits = logits.masked_fill(~allowed, -torch.inf)
    if params.temperature > 0:
        logits = transformers.TemperatureLogitsWarper(params.temperature)(ids, logits)
        if params.top_k > 0:
            logits = transformers.TopKLogitsWarper(params.top_k)(ids, logits)
        if params.top_p < 1:
            logits = transformers.TopPLogitsWarper(params.top_p)(ids, logits)
        if params.min_p > 0:
            logits = transformers.MinPLogitsWarper(params.min_p)(ids, logits)
    return logits.log_softmax(-1)


def gaps(model, sample, params=None, allowed=None):
    truth = true_distributions(model, sample, params, allowed)[range(len(sample.token_ids)), sample.token_ids]
    return (truth - torch.tensor(sample.logprobs)).abs()


def assert_serves(engine, model, params=None, prompts=PROMPTS, tolerance=1e-3):
    params = params or SamplingParams(n=2, max_tokens=6, seed=0)
    samples = engine.generate(prompts, params)
    assert max(gaps(model, sample, params).max() for sample in samples) < tolerance
    return samples


def train_step(model, samples, rate=1e-3):
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=rate)
    ids = torch.tensor([samples[0].prompt_ids + samples[0].token_ids])
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def bits(samples):
    return [(sample.token_ids, sample.logprobs) for sample in samples]


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.002)
    return result


@contextmanager
def generating(engine, prompts=PROMPTS, params=LONG, **arguments):
    """Yields a future once every sample has a token. Whatever is unfinished afterwards is aborted."""
    before = engine.status().generated_tokens
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(engine.generate, prompts, params, **arguments)
        try:
            wait_until(lambda: future.done() or engine.status().generated_tokens > before + 3 * len(prompts) * params.n)
            yield future
        finally:
            if not future.done():
                engine.abort()


def advance(engine, tokens=30):
    before = engine.status().generated_tokens
    wait_until(lambda: engine.status().generated_tokens >= before + tokens)


def ranks_under(pid=None, model=""):
    """The rank processes that descend from a process, by rank."""
    children = [child for child in psutil.Process(pid).children(recursive=True) if is_alive(child)]
    found = [c for c in children if "rollout.worker" in c.cmdline() and f'"model":"{model}' in c.cmdline()[-1]]
    return sorted(found, key=lambda process: re.search(r'"rank":(\d+)', process.cmdline()[-1])[1])


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextmanager
def running(*command, **settings):
    process = subprocess.Popen(list(map(str, command)), text=True, **settings)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextmanager
def serving(model, *flags, within=(), **settings):
    """A real `rollout serve`, with `url` set on its process."""
    with running(*within, *ROLLOUT, "serve", model, "--port", 0, *flags, stderr=subprocess.PIPE, **settings) as process:
        process.log = []
        for line in process.stderr:
            process.log.append(line)
            if found := re.search(r"Serving at (\S+)", line):
                process.url = found[1]
                break
        else:
            raise AssertionError("".join(process.log))
        reader = ThreadPoolExecutor(1)
        reader.submit(process.log.extend, process.stderr)
        reader.shutdown(wait=False)
        yield process


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def trainer_ranks(size, *arguments):
    """The processes of one torch.distributed job, with no launcher that would end the others when one dies."""
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(size)}
    with ExitStack() as stack:
        environments = (os.environ | job | {"RANK": str(rank), "OMP_NUM_THREADS": "1"} for rank in range(size))
        yield [stack.enter_context(running(*TRAINER, *arguments, env=env, **PIPES)) for env in environments]


ROOT = Path(__file__).parents[2]


def output_of(*command, **settings):
    return subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True, **settings).stdout


def byte_tokenizer(first=()):
    """A token for each byte, starting with the characters `first`, and then an EOS."""
    letters = dict.fromkeys([*first, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())])
    core = tokenizers.Tokenizer(tokenizers.models.BPE({letter: id for id, letter in enumerate(letters)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>")
