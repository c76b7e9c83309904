"""`rollout generate`: checks every prompt, then keeps the engine full and writes samples in the prompts' order."""

import asyncio
import json
import os
import sys
from collections import deque
from collections.abc import Iterable
from functools import partial
from itertools import islice
from typing import Any

import uvloop
from msgspec import Struct
from msgspec.structs import fields
from tqdm import tqdm

from rollout.cli.output_formats import open_output, stored_lines
from rollout.cli.prompt_files import Entry, PromptFile
from rollout.cli.replay import replay_difference
from rollout.cli.rewards import RewardFunction, evaluate, load_reward_function
from rollout.cli.sample_files import FORMAT, Output, fields_of, refusal
from rollout.client.arguments import generate_command
from rollout.client.collector import SampleCollector
from rollout.frontend.startup import Running, start_engine
from rollout.protocol.commands import Generate, GetStatus, Prepare
from rollout.protocol.errors import InvalidRequest, RolloutError, some_of
from rollout.protocol.options import EngineOptions
from rollout.protocol.outputs import Status
from rollout.protocol.requests import TokenizedRequest
from rollout.protocol.sampling_params import SamplingParams, sample_seed
from rollout.protocol.sync_commands import GetSchema, Schema

_MAX_BUFFERED_SAMPLES = 32_768  # that may wait in memory behind an earlier, longer one
_REWARDS_SUFFIX = ".rewards.jsonl"
_progress = partial(tqdm, mininterval=0.2 if sys.stderr.isatty() else 10, smoothing=0)


class _FileSampler:
    """Turns the entries of a prompt file into the lines of an output. It runs on the command's event loop."""

    def __init__(self, engine: Running, params: SamplingParams, chat: bool, output: Output) -> None:
        self._engine = engine
        self._params = params
        self._chat = chat
        self._output = output

    async def prompt_ids(self, entry: Entry) -> list[int]:
        """Has the engine check and tokenise an entry's prompt."""
        await asyncio.sleep(0)  # or checking a long file of token ids would hold up Ctrl-C
        prompt = entry.prompt
        if self._chat and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        try:
            params = None
            if isinstance(prompt[0], dict):
                params = SamplingParams(
                    tools=entry.optional("tools"),
                    chat_template_kwargs=entry.optional("chat_template_kwargs"),
                )
            started = await self._engine.call(Prepare(generate=generate_command([prompt], params, None)))
        except InvalidRequest as error:
            raise InvalidRequest(f"{entry.place}: {str(error).replace('prompts[0]', 'the prompt')}") from None
        return list(started.samples[0].prompt_ids)

    async def check_prompts(self, entries: Iterable[Entry], max_model_len: int) -> None:
        """Tokenises every prompt. It warns of those that are too long, or whose stored samples have other ids."""
        too_long = []
        changed = []
        first_siblings = islice(self._output.lines(), 0, self._output.endings.total(), self._params.n)
        for entry in entries:
            if line := next(first_siblings, None):
                if not await self._gives_ids(entry, fields_of(line)["prompt_ids"]):
                    changed.append(entry.place)
            elif len(await self.prompt_ids(entry)) >= max_model_len:
                too_long.append(entry.place)
        if changed:
            _warn(
                "These prompts are now tokenised differently than for their stored samples, which are kept. "
                f"To draw all samples alike, name another output: {some_of(changed, 3)}"
            )
        if too_long:
            _warn(f"Too long for max_model_len, so their samples will be errors: {some_of(too_long, 3)}")

    async def _gives_ids(self, entry: Entry, stored_ids: list[int]) -> bool:
        try:
            return await self.prompt_ids(entry) == stored_ids
        except InvalidRequest:  # its samples are there, so it must not keep the rest from being drawn
            return False

    async def sample_all(self, entries: Iterable[Entry], batch_size: int, bar: tqdm) -> None:
        """Keeps about two batches of samples in the engine, and writes the finished ones in the entries' order."""
        n = self._params.n
        num_written = self._output.endings.total()
        room = asyncio.Semaphore(2 * batch_size // n + 2)
        max_tasks = (_MAX_BUFFERED_SAMPLES + 2 * batch_size) // n
        tasks = deque[asyncio.Task[Any]]()
        try:
            for entry in entries:
                await room.acquire()
                first_missing = max(0, num_written - n * entry.number)
                task = asyncio.create_task(self._sample(entry, range(first_missing, n), bar))
                task.add_done_callback(lambda _: room.release())
                tasks.append(task)
                while tasks and (tasks[0].done() or len(tasks) > max_tasks):
                    self._output.write(*await tasks.popleft())
            while tasks:
                self._output.write(*await tasks.popleft())
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _sample(self, entry: Entry, siblings: range, bar: tqdm) -> tuple[list[bytes], list[Any]]:
        """Returns lines and finish reasons, from the seeds that one call with all the prompts would derive."""
        prompt_ids = await self.prompt_ids(entry)
        seeds = (sample_seed(self._params.seed, entry.number, sibling) for sibling in siblings)
        request = TokenizedRequest.from_seeds("", 0, prompt_ids, self._params, seeds)
        collector = SampleCollector()
        async for event in self._engine.generate(Generate(prompts=[request.to_group()], params=self._params)):
            collector.add(event)
        bar.update(len(siblings))
        lines = [self._output.line(entry, *pair) for pair in zip(siblings, collector.samples, strict=True)]
        return lines, [sample.finish_reason for sample in collector.samples]


def _flags_of(kind: type[Struct], flags: dict[str, Any]) -> dict[str, Any]:
    return {name: flags[name] for name in kind.__struct_fields__ if name in flags}


def _warn(message: str) -> None:
    print(message, file=sys.stderr)


def _settings(flags: dict[str, Any], params: SamplingParams, status: Status, schema: Schema) -> dict[str, Any]:
    """Lists all that shapes the samples, as it will read back from JSON."""
    settings = {}
    for field in fields(params):
        value = getattr(params, field.name)
        if value != field.default:
            settings[field.name] = value
    settings |= {"weights": status.fingerprint, "dtype": status.dtype, "max_model_len": status.max_model_len}
    if status.device == "cpu" and status.compute_dtype != "float32":  # files of every release leave the default out
        settings["compute_dtype"] = status.compute_dtype
    settings |= {name: flags[name] for name in ("tokenizer", "prompt_key", "chat") if flags[name]}
    settings |= {"format": FORMAT, "config": schema.model_config}
    return dict(json.loads(json.dumps(settings)))


async def _check_format1_lines(engine: Running, status: Status, params: SamplingParams, output: Output) -> None:
    """Refuses lines of format 1 that another model drew. They have no config, and another kind of fingerprint."""
    count = output.format1_lines
    rows = map(fields_of, islice(output.lines(), count))
    if difference := await replay_difference(engine, status, params, rows):
        raise refusal(output.name, f"has samples of other weights or another config: {difference}")
    _warn(
        f"The first {count} samples of {output.name} are in format 1, and are kept as they are. "
        f'Later ones have "format": {FORMAT} in their settings: they also end at the tokenizer\'s EOS, '
        "and their text keeps special tokens and a leading space"
    )


async def _generate(
    flags: dict[str, Any], params: SamplingParams, prompts: PromptFile, total: int, output: Output
) -> int:
    """Completes the output, and returns how many samples it had already."""
    earlier = output.earlier_settings()
    # The default can depend on the free memory, which a resumed run must not.
    flags = flags | {"max_model_len": flags["max_model_len"] or earlier.get("max_model_len")}
    options = EngineOptions.parse(**_flags_of(EngineOptions, flags))
    engine = await start_engine(options)
    try:
        status = await engine.call(GetStatus())
        output.settings = _settings(flags, params, status, await engine.call(GetSchema()))
        if not flags["max_model_len"] and (earlier or status.max_model_len_lowered_from):
            # A limit that the engine chose makes errors of the samples that reach it, and so shapes no result.
            del output.settings["max_model_len"]
        output.check(prompts, params.n)
        if output.format1_lines:
            await _check_format1_lines(engine, status, params, output)
        sampler = _FileSampler(engine, params, flags["chat"], output)
        checking = _progress(islice(prompts, total), "Checking", total, unit=" prompts", delay=2)
        await sampler.check_prompts(checking, status.max_model_len)
        output.mend_last_line()
        written = output.endings.total()
        with _progress(desc="Generating", total=total * params.n, initial=written, unit=" samples") as bar:
            remaining = islice(prompts, written // params.n, total)
            await sampler.sample_all(remaining, status.max_running, bar)
    finally:
        await engine.close()
    if output.endings.total() != total * params.n:
        raise InvalidRequest(f"{prompts.path} was shortened during the run")
    return written


def _report_rewards(flags: dict[str, Any], function: RewardFunction, prompts: PromptFile, count: int) -> None:
    """Scores a finished output. Its rewards go to a file of their own, so that they can change and the samples stay."""
    path = flags["output"] + _REWARDS_SUFFIX
    rows = _progress(map(fields_of, stored_lines(flags["output"], prompts)), "Scoring", count, unit=" samples", delay=2)
    metrics = evaluate(function, rows, flags["n"], flags["pass_threshold"], path)
    print(f"{path} has their rewards.")
    for name, value in metrics.items():
        print(f"{name:<12}{value:.4f}")


def run_generate(flags: dict[str, Any]) -> None:
    params = SamplingParams(**_flags_of(SamplingParams, flags))
    paths = [path for path in (flags["prompts"], flags["output"]) if os.path.exists(path)]
    if odd := [path for path in paths if not os.path.isfile(path)]:
        raise InvalidRequest(f"{odd[0]} must be an ordinary file, since it is read more than once")
    if len(paths) == 2 and os.path.samefile(*paths):
        raise InvalidRequest(f"{flags['output']} is the file of prompts itself. Name another output")
    reward_function = None if flags["reward"] is None else load_reward_function(flags["reward"])
    if reward_function and os.path.realpath(flags["prompts"]) == os.path.realpath(flags["output"] + _REWARDS_SUFFIX):
        raise InvalidRequest(f"The rewards would replace {flags['prompts']}. Name another output")
    try:
        prompts = PromptFile(flags["prompts"], flags["prompt_key"])
        total = sum(1 for _ in prompts)
        if not total:
            raise InvalidRequest(f"{prompts.path} has no prompts")
        with open_output(flags["output"], prompts) as output:
            written = uvloop.run(_generate(flags, params, prompts, total, output))
        endings = ", ".join(f"{count} {ending}" for ending, count in output.endings.most_common())
        print(f"{flags['output']} has {total * params.n} samples ({endings}). {written} were there already.")
        if reward_function:
            _report_rewards(flags, reward_function, prompts, total * params.n)
    except OSError as error:
        raise RolloutError(f"{error.filename or flags['output']}: {error.strerror or error}") from error
