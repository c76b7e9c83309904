"""Compares the engine with transformers on a tiny random model of every type that transformers has.

    python benchmarks/model_sweep.py                       # every causal LM type, and every other multimodal one
    python benchmarks/model_sweep.py mamba2 llama4         # these types
    python benchmarks/model_sweep.py --last wrong failed   # the types that had these outcomes last time

The models and the last result of each type stay in `--folder`.
"""

import argparse
import collections
import contextlib
import copy
import json
import logging
import os
import random
import signal
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

import torch
import transformers
from forked_workers import fork_workers
from tiny_models import FIRST_PLAIN_TOKEN, SPECIAL_TOKENS, VOCAB_SIZE, tiny_config, tiny_model
from transformers.models.auto import modeling_auto

from rollout import Engine, SamplingParams, StartupError

CAUSAL = list(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
MULTIMODAL = [name for name in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES if name not in CAUSAL]
OUTCOMES = {
    "match": "every logprob is within the tolerance of the plain forward pass",
    "refused": "the engine did not start, and said why",
    "wrong": "a logprob differs",
    "failed": "the engine started, and then a call failed",
    "unbuilt": "no tiny model could be built",
    "unusable": "transformers itself cannot generate from text with it",
}
TOLERANCE = 1e-3
SECONDS_PER_TYPE = 300
LONG_PROMPT = 517  # a few tokens more than a step on CPU takes, so that its prefill is chunked
PARAMS = SamplingParams(n=2, max_tokens=6, ignore_eos=True, seed=0)
MAX_SEEDS = 5
# Doge's sparse attention gives equal tokens the very same score. Which of those `topk` takes depends on the length of
# the row, so even the plain forward pass changes with the tokens that follow. It is compared with that choice fixed.
WITH_TIES = ("doge",)


@contextlib.contextmanager
def first_of_ties():
    """Makes `topk` take the first of equal values."""

    def topk(values, k, dim=-1, largest=True, sorted=True):
        ordered = values.sort(dim=dim, descending=largest, stable=True)
        return torch.return_types.topk([part.narrow(dim, 0, k) for part in ordered])

    with mock.patch.object(torch, "topk", topk), mock.patch.object(torch.Tensor, "topk", topk):
        yield


def prompt_of(length):
    return random.Random(length).choices(range(FIRST_PLAIN_TOKEN, VOCAB_SIZE), k=length)


@torch.no_grad()
def plain_logprobs(model, prompt_ids, token_ids):
    """Returns the logprobs of `token_ids` from one forward pass without a cache, as a trainer computes them."""
    logits = model(input_ids=torch.tensor([prompt_ids + token_ids]), use_cache=False).logits
    logprobs = logits[0, -len(token_ids) - 1 : -1].log_softmax(-1)
    return logprobs[range(len(token_ids)), token_ids]


def own_gap(model):
    """Returns how far transformers' `generate` is from its own plain forward pass."""
    prompt = prompt_of(75)
    ids = torch.tensor([prompt])
    lengths = {"min_new_tokens": 4, "max_new_tokens": 4}
    outputs = {"return_dict_in_generate": True, "output_logits": True}
    output = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths, **outputs)
    token_ids = output.sequences[0, -4:].tolist()
    logprobs = torch.cat(output.logits).log_softmax(-1)[range(4), token_ids]
    gap = (logprobs - plain_logprobs(model, prompt, token_ids)).abs().max().item()
    if gap != gap:
        raise ValueError("its logits are not finite")
    return gap


@torch.no_grad()
def is_unstable(model):
    """Says whether the last bits of the weights move the plain forward pass by more than the tolerance.

    They can where a model rounds its activations or takes a top-k. Such a model is no reference for other kernels.
    """
    tokens = prompt_of(LONG_PROMPT), prompt_of(PARAMS.max_tokens)
    expected = plain_logprobs(model, *tokens)
    for _ in range(8):
        shaken = copy.deepcopy(model)
        for parameter in shaken.parameters():
            parameter.mul_(1 + 2e-7 * torch.randn_like(parameter))
        if (plain_logprobs(shaken, *tokens) - expected).abs().max() >= TOLERANCE:
            return True
    return False


def largest_gap(model, samples):
    gaps = [plain_logprobs(model, s.prompt_ids, s.token_ids) - torch.tensor(s.logprobs) for s in samples]
    return torch.cat(gaps).abs().nan_to_num(torch.inf).max().item()


def engine_gaps(engine, model, trained):
    """Yields the name of each stage, and the largest difference from transformers in it."""
    yield "chunked prefill", largest_gap(model, engine.generate([prompt_of(LONG_PROMPT)], PARAMS))
    prompts = [prompt_of(3), prompt_of(6) + SPECIAL_TOKENS + prompt_of(7), prompt_of(75)]
    samples = engine.generate(prompts, PARAMS)
    yield "groups", largest_gap(model, samples)
    second_turn = samples[-1].prompt_ids + samples[-1].token_ids + prompt_of(9)
    yield "second turn", largest_gap(model, engine.generate([second_turn], PARAMS))
    engine.update_weights(trained)
    yield "sync", largest_gap(trained, engine.generate(prompts[1:], PARAMS))


def cause_of(error):
    logging.getLogger("sweep").debug("", exc_info=error)
    text = str(error) if isinstance(error, StartupError) else f"{type(error).__name__}: {error}"
    return " ".join(text.partition(". Supported:")[0].split())


def check_engine(folder, model, trained):
    """Returns the engine's outcome, with its cause or its gaps."""
    options = {"device": "cpu", "threads": 1, "kv_cache_tokens": 4096, "max_model_len": 600, "max_running": 8}
    gaps = {}
    try:
        with Engine(folder, **options) as engine:
            implementation = engine.status().implementation
            for stage, gap in engine_gaps(engine, model, trained):
                gaps[stage] = gap
    except StartupError as error:
        return {"outcome": "refused", "cause": cause_of(error)}
    except Exception as error:
        return {"outcome": "failed", "cause": cause_of(error), "gaps": gaps}
    outcome = "match" if max(gaps.values()) < TOLERANCE else "wrong"
    return {"outcome": outcome, "implementation": implementation, "gaps": gaps}


def check_type(model_type, folder, starts_engine, seed=0):
    """Returns the result for one type."""
    try:
        config = tiny_config(model_type)
        model = tiny_model(config, seed)
        model.save_pretrained(folder)
    except Exception as error:
        lacks_package = isinstance(error, ImportError)
        return {"outcome": "unusable" if lacks_package else "unbuilt", "cause": cause_of(error)}
    try:
        own = {"own_gap": own_gap(model)}
    except Exception as error:
        own = {"outcome": "unusable", "cause": cause_of(error)}
    if not starts_engine:
        return own
    result = check_engine(folder, model, tiny_model(config, seed + MAX_SEEDS))
    if result["outcome"] == "wrong" and seed + 1 < MAX_SEEDS and is_unstable(model):
        return {"seed": seed + 1} | check_type(model_type, folder, starts_engine, seed + 1)
    return result if result["outcome"] == "wrong" and "outcome" in own else result | own


def describe(result):
    notes = [result.get("implementation", ""), result.get("cause", "")[:400]]
    gaps = result.get("gaps", {})
    if result.get("outcome") == "match":
        notes.append(f"{max(gaps.values()):.0e}")
    notes += [f"{stage}: {gap:.0e}" for stage, gap in gaps.items() if gap >= TOLERANCE]
    if result.get("own_gap", 0) >= TOLERANCE:
        notes.append(f"(transformers' generate is {result['own_gap']:.0e} from its own forward pass)")
    if "seed" in result:
        notes.append(f"(with seed {result['seed']}, as transformers' own result is unstable with those before)")
    return f"{result.get('outcome', 'built'):8} {' '.join(filter(None, notes))}"


def print_summary(title, results):
    """Prints the types by outcome. One that was not built counts against the engine."""
    by_outcome = collections.defaultdict(list)
    for model_type, result in results.items():
        by_outcome[result.get("outcome")].append(model_type)
    usable = len(results) - len(by_outcome["unusable"])
    if not usable:
        return
    matches = len(by_outcome["match"])
    print(f"\n{title}: {matches} of the {usable} that transformers may generate with match ({matches / usable:.1%})")
    for outcome, meaning in OUTCOMES.items():
        names = "" if outcome == "match" else " ".join(by_outcome[outcome])
        print(f"  {len(by_outcome[outcome]):3} {outcome} ({meaning}) {names}")
    if with_ties := [name for name in WITH_TIES if name in results]:
        print(f"  Compared with ties in top-k going to the first key, on both sides: {' '.join(with_ties)}")


def last_results(folder):
    return {file.parent.name: json.loads(file.read_text()) for file in sorted(folder.glob("*/result.json"))}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", help="values of model_type, or `causal` or `multimodal` for all of a kind")
    parser.add_argument("--last", nargs="+", choices=OUTCOMES, help="only the types with these last outcomes")
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir()) / "sweep-models")
    parser.add_argument("--report", action="store_true", help="print the last results, and run nothing")
    parser.add_argument("--build-only", action="store_true", help="start no engine")
    parser.add_argument("--verbose", action="store_true", help="print tracebacks")
    return parser.parse_args()


def time_out(*_):
    raise TimeoutError(f"it took more than {SECONDS_PER_TYPE} s")


def main():
    arguments = parse_arguments()
    kinds = {"causal": CAUSAL, "multimodal": MULTIMODAL}
    types = [name for given in arguments.types or kinds for name in kinds.get(given, [given])]
    last = last_results(arguments.folder)
    if arguments.last:
        types = [name for name in types if last.get(name, {}).get("outcome") in arguments.last]

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"  # for the workers
    transformers.logging.disable_progress_bar()
    logging.getLogger("rollout").setLevel(logging.ERROR)
    if arguments.verbose:
        logging.getLogger("sweep").setLevel(logging.DEBUG)
        logging.getLogger("sweep").addHandler(logging.StreamHandler())
    torch.set_num_threads(1)
    signal.signal(signal.SIGALRM, time_out)

    results = {}
    for model_type in types:
        started = time.monotonic()
        if arguments.report:
            result = last.get(model_type, {"outcome": "unbuilt", "cause": "it has not been run"})
        else:
            folder = arguments.folder / model_type
            folder.mkdir(parents=True, exist_ok=True)
            signal.alarm(SECONDS_PER_TYPE)
            context = first_of_ties if model_type in WITH_TIES else contextlib.nullcontext
            fork_workers(context)
            with context():
                result = check_type(model_type, folder, starts_engine=not arguments.build_only)
            signal.alarm(0)
            (folder / "result.json").write_text(json.dumps(result))
        results[model_type] = result
        print(f"{model_type:26} {time.monotonic() - started:4.1f} s  {describe(result)}", flush=True)

    print(f"\ntransformers {transformers.__version__}, tolerance {TOLERANCE:g}")
    print_summary("Causal LM types", {name: result for name, result in results.items() if name in CAUSAL})
    print_summary("Other multimodal types", {name: result for name, result in results.items() if name not in CAUSAL})
    return any(result.get("outcome") in ("wrong", "failed") for result in results.values())


if __name__ == "__main__":
    raise SystemExit(main())
