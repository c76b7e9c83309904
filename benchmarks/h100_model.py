"""Runs workloads on a model of an H100: the product's memory plan, scheduler and attention plans, and a modelled clock.

The counts are exact for the steps that are priced. Tokens a second are MODELLED, from the constants in h100_clock.py,
and are no measurement. Random tokens say nothing about drafts, so nothing is drafted unless --acceptance is given.
"""

import argparse
import json
import tempfile
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import gpu_workloads
import numpy as np
import torch
from h100_clock import Clock, Constants
from null_device import FREE_BYTES, TOTAL_BYTES
from shapes import save_config

from rollout import SamplingParams
from rollout.kernels.batch import Batch
from rollout.kernels.cuda.ops import TritonOps
from rollout.models.decoder import model_of
from rollout.models.registry import read_config
from rollout.models.sharding import shard_of
from rollout.protocol.options import EngineOptions
from rollout.protocol.step import StepOutput
from rollout.protocol.worker import Request
from rollout.scheduler.scheduler import Scheduler
from rollout.scheduler.speculation import Drafter
from rollout.worker.memory_plan import plan_memory
from rollout.worker.step_inputs import PageTables

WORKLOADS = {
    "1k/1k": partial(gpu_workloads.groups, 16, 16, 1024, 1024),
    "2k/256": partial(gpu_workloads.groups, 16, 16, 2048, 256),
    "long": partial(gpu_workloads.long_answers, 32, 8192, 12000, 32768),
    "multi-turn": gpu_workloads.multi_turn,
}
CASES = [  # a shape, its tp_size and a workload
    ("8B", 1, "1k/1k"),
    ("8B", 1, "2k/256"),
    ("8B", 1, "multi-turn"),
    ("0.6B", 1, "1k/1k"),
    ("0.6B", 1, "2k/256"),
    ("30B-A3B", 1, "1k/1k"),
    ("30B-A3B", 1, "2k/256"),
    ("72B", 8, "1k/1k"),
    ("72B", 8, "2k/256"),
    ("8B", 1, "long"),
    ("30B-A3B", 2, "long"),
    ("72B", 8, "long"),
]
_STEPS_PER_PRICE = 16  # decode steps of the same samples differ so little that one price serves this many


@dataclass
class Result:
    """The totals of a run. Seconds are modelled."""

    kv_tokens: int
    preemptions: int = 0
    generated_tokens: int = 0
    prefill_rows: int = 0
    steps: int = 0
    kv_read: int = 0
    unique_kv: int = 0
    all_kv_read: int = 0
    all_unique_kv: int = 0
    seconds: Counter = field(default_factory=Counter)
    slow_peer_seconds: float = 0.0
    fast_peer_seconds: float = 0.0

    def add_step(self, cost):
        self.steps += 1
        self.kv_read += cost.kv_read
        self.unique_kv += cost.unique_kv
        self.all_kv_read += cost.all_kv_read
        self.all_unique_kv += cost.all_unique_kv
        self.seconds.update(cost.seconds)
        self.slow_peer_seconds += cost.slow_peer_seconds
        self.fast_peer_seconds += cost.fast_peer_seconds


class _Agents:
    """Plays episodes against a scheduler. Each sends its next turn as soon as it has an answer."""

    def __init__(self, scheduler, episodes):
        self._scheduler = scheduler
        self._waiting = {}  # by sample id: its prompt, and the turns after it
        self._next_id = 0
        scheduler.add([self._request([], episode) for episode in episodes])

    def take(self, finished):
        for delta in finished:
            prompt, turns = self._waiting.pop(delta.index)
            if turns:
                self._scheduler.add([self._request(prompt + delta.token_ids, turns)])

    def _request(self, history, turns):
        sample_id = self._next_id
        self._next_id += 1
        prompt = history + turns[0].input_ids
        self._waiting[sample_id] = (prompt, turns[1:])
        params = SamplingParams(max_tokens=turns[0].output_length)
        return Request(sample_id, prompt, params, seeds=[0], outputs=[[]], stop_ids=set(), streamed=False)


class _NoNgrams:
    """A proposer that finds nothing, since random tokens say nothing about how often text repeats itself."""

    context = 1

    def learn(self, runs):
        pass

    def propose(self, contexts, depth, min_chance):
        return np.zeros((len(contexts), 1), int), np.zeros((len(contexts), 1))


class _Prices:
    """Follows the page tables through the steps, and has the clock price those that are unlike the recent ones."""

    def __init__(self, limits, clock):
        num_pages = -(-limits.max_model_len // limits.page_tokens)
        self._tables = PageTables(Batch.empty(torch.device("cpu"), 1, limits.max_running, num_pages), [1])
        self._clock = clock
        self._known = {}

    def cost(self, step, step_number):
        self._tables.update(step)
        if not len(step.tokens):
            return None
        if step_number % _STEPS_PER_PRICE == 0:
            self._known.clear()
        key = (step.is_draft, step.slots.tobytes())
        if key not in self._known or len(step.output_sources) < len(step.slots):
            self._known[key] = self._clock.cost(self._tables.host_batch(step), step.output_sources)
        return self._known[key]


def _output_of(step, acceptance, rng):
    """Draws random tokens, except that each draft token turns out to be right with the chance `acceptance`."""
    rows = step.output_sources
    tokens = rng.integers(gpu_workloads.NUM_TOKEN_IDS, size=len(rows))
    if acceptance:
        has_draft = np.append(step.slots[1:] == step.slots[:-1], False)[rows]
        drafts = step.tokens[rows[has_draft] + 1]
        tokens[has_draft] = drafts ^ (rng.random(len(drafts)) >= acceptance)
    return StepOutput(tokens.tolist(), [-1.0] * len(rows))


def _run(plan, clock, episodes, acceptance):
    # Alone on its GPU, an engine grows its cache at the first request.
    limits = replace(plan.limits, least_pages=None)
    drafter = Drafter(_NoNgrams(), limits.max_running, plan.kv_token_cost, self_drafts=True) if acceptance else None
    scheduler = Scheduler(limits, drafter)
    agents = _Agents(scheduler, episodes)
    result = Result(kv_tokens=(limits.pages - 1) * limits.page_tokens)
    prices = _Prices(limits, clock)
    rng = np.random.default_rng(0)
    was_draft = False

    while scheduler.has_work:
        step = scheduler.plan()
        seconds = 0.0
        if cost := prices.cost(step, result.steps):
            result.add_step(cost)
            seconds = cost.seconds.total()
        if was_draft and not step.is_draft:  # a verification overlaps neither its own planning nor the next step's
            waiting = 2 * clock.host_seconds(len(step.output_sources))
            result.seconds["host"] += waiting
            seconds += waiting
        was_draft = step.is_draft
        _, outputs = scheduler.accept(_output_of(step, acceptance, rng), 0, seconds)
        agents.take(outputs.deltas)

    counters = scheduler.counters
    result.preemptions = counters.preemptions
    result.generated_tokens = counters.generated_tokens
    num_answers = sum(map(len, episodes))  # the first token of each comes from a row of its prompt
    result.prefill_rows = counters.computed_tokens - counters.generated_tokens + num_answers
    return result


def simulate(shape, episodes, constants=None, acceptance=0, **options):
    """Returns the `Result` of an engine with these options, which has its GPUs to itself. The peer never drafts."""
    options = EngineOptions.parse(shape, **options)
    with tempfile.TemporaryDirectory() as folder:
        save_config(shape, folder)
        config = read_config(Path(folder), trust_remote_code=False)
    ops = TritonOps(torch.device("cuda", 0), config.dtype, options.deterministic)
    plan = plan_memory(options, config, ops, FREE_BYTES, TOTAL_BYTES)
    model = model_of(config, shard_of(config, 0, options.tp_size))
    clock = Clock(model, options.tp_size, options.deterministic, constants or Constants())
    plain = _run(plan, clock, episodes, acceptance=0)
    if not acceptance:
        return plain
    drafting = _run(plan, clock, episodes, acceptance)
    return replace(drafting, slow_peer_seconds=plain.slow_peer_seconds, fast_peer_seconds=plain.fast_peer_seconds)


def _row(name, result):
    """Returns the cells of a case's row, by the names of their columns."""
    seconds = result.seconds.total()
    tokens = result.generated_tokens
    shares = [f"{kind} {part / seconds:.0%}" for kind, part in result.seconds.most_common(3)]
    return {
        "Case": name,
        "Tokens of KV": f"{result.kv_tokens:,}",
        "Preemptions": f"{result.preemptions:,}",
        "Mean batch": f"{tokens / result.steps:.0f}",
        "KV read / unique": f"{result.kv_read / result.unique_kv:.2f}",
        "With prefill": f"{result.all_kv_read / result.all_unique_kv:.2f}",
        "Prefill rows": f"{result.prefill_rows:,}",
        "Modelled tokens/s": f"{tokens / seconds:,.0f}",
        "Modelled peer": f"{tokens / result.slow_peer_seconds:,.0f} to {tokens / result.fast_peer_seconds:,.0f}",
        "Modelled time": ", ".join(shares),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="the cases whose names hold one of these words")
    parser.add_argument("--constants", type=Path, help="the constants.json that `make gpu-check` has measured")
    parser.add_argument("--acceptance", type=float, default=0, help="the chance that a self-drafted token is right")
    parser.add_argument("--options", type=json.loads, default={}, help="engine options, as a JSON object")
    arguments = parser.parse_args()
    constants = Constants.load(arguments.constants) if arguments.constants else Constants()
    cases = {f"{shape}, TP {tp_size}, {workload}": (shape, tp_size, workload) for shape, tp_size, workload in CASES}
    chosen = [name for name in cases if any(word in name for word in arguments.only)]
    if not chosen:
        parser.error(f"--only matches none of these: {'; '.join(cases)}")

    for name in chosen:
        shape, tp_size, workload = cases[name]
        options = {"tp_size": tp_size} | arguments.options
        result = simulate(shape, WORKLOADS[workload](), constants, arguments.acceptance, **options)
        row = _row(name, result)
        if name == chosen[0]:
            print(f"| {' | '.join(row)} |\n{'|---' * len(row)}|")
        print(f"| {' | '.join(row.values())} |", flush=True)


if __name__ == "__main__":
    main()
