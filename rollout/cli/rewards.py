"""Gives the samples of `rollout generate` to a reward function, and works out pass@k."""

import asyncio
import contextlib
import importlib
import importlib.util
import inspect
import itertools
import json
import math
import os
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, SupportsFloat

from rollout.protocol.errors import InvalidRequest

Row = dict[str, Any]
RewardFunction = Callable[[Row], Any]

_ROWS_AT_ONCE = 64  # that a coroutine function works on


def load_reward_function(name: str) -> RewardFunction:
    """Finds a function by `FILE.py:FUNCTION` or `MODULE:FUNCTION`."""
    source, _, attribute = name.rpartition(":")
    if not source:
        raise InvalidRequest(f"--reward must be FILE.py:FUNCTION or MODULE:FUNCTION, not {name!r}")
    try:
        function: RewardFunction = getattr(_import(source), attribute)
        inspect.signature(function).bind({})
    except Exception as error:  # the module is the user's code
        raise InvalidRequest(
            f"--reward {name} does not give a function of one row ({type(error).__name__}: {error})"
        ) from error
    return function


def _import(source: str) -> ModuleType:
    """Imports a file or a module. As under `python FILE` and `python -m MODULE`, it can import its neighbours."""
    if not source.endswith(".py"):
        sys.path.append(os.getcwd())
        return importlib.import_module(source)
    sys.path.append(os.path.dirname(os.path.abspath(source)))
    spec = importlib.util.spec_from_file_location(Path(source).stem, source)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(spec.name, module)  # where dataclasses and pickle look for it
    spec.loader.exec_module(module)
    return module


def pass_at_k(n: int, passed: int, k: int) -> float:
    """Returns the chance that k of a prompt's n samples, chosen without replacement, include one that has passed."""
    return 1 - math.comb(n - passed, k) / math.comb(n, k)


def evaluate(function: RewardFunction, rows: Iterable[Row], n: int, threshold: float, path: str) -> dict[str, float]:
    """Replaces `path` by a file with each row's reward. Returns the mean reward, and pass@k for 1, 2, 4, ... and n."""
    prompts_by_passes = Counter[int]()
    total = 0.0
    passed = 0
    temporary = Path(f"{path}.partial")
    try:
        with temporary.open("w") as file:
            for line in _reward_lines(function, iter(rows)):
                print(json.dumps(line), file=file)
                total += line["reward"]
                passed += line["reward"] >= threshold
                if line["sibling"] == n - 1:
                    prompts_by_passes[passed] += 1
                    passed = 0
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    prompts = prompts_by_passes.total()
    metrics = {"mean reward": total / (prompts * n)}
    for k in sorted({2**power for power in range(n.bit_length())} | {n}):
        chances = (count * pass_at_k(n, passes, k) for passes, count in prompts_by_passes.items())
        metrics[f"pass@{k}"] = sum(chances) / prompts
    return metrics


def _reward_lines(function: RewardFunction, rows: Iterator[Row]) -> Iterator[Row]:
    """Yields the rewards in order. A plain function runs in the main thread and outside any loop, as many need to."""
    if not inspect.iscoroutinefunction(function):
        for row in rows:
            with _reward_line(row) as line:
                line["reward"] = _checked(function(row))
            yield line
        return

    async def awaited(row: Row) -> Row:
        with _reward_line(row) as line:
            line["reward"] = _checked(await function(row))
        return line

    async def all_awaited(batch: list[Row]) -> list[Row]:
        return await asyncio.gather(*map(awaited, batch))

    with asyncio.Runner() as runner:
        while batch := list(itertools.islice(rows, _ROWS_AT_ONCE)):
            yield from runner.run(all_awaited(batch))


@contextlib.contextmanager
def _reward_line(row: Row) -> Iterator[Row]:
    """Yields the line for a row's reward, and names the row in the error if the block fails."""
    line = {"prompt_index": row["prompt_index"], "sibling": row["sibling"]}
    try:
        yield line
    except Exception as error:  # the function is the user's code
        raise InvalidRequest(
            f"The reward function failed at prompt_index {line['prompt_index']}, sibling {line['sibling']}. "
            f"The samples are kept, so mend it and run the command again.\n{traceback.format_exc().rstrip()}"
        ) from error


def _checked(reward: Any) -> float:
    if not isinstance(reward, SupportsFloat) or not math.isfinite(reward):
        raise ValueError(f"a reward must be a finite number or a bool, not {reward!r:.80}")
    return float(reward)
