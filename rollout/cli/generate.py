"""`rollout generate`: checks every prompt, then keeps the engine full and writes samples in the prompts' order."""

import asyncio
import json
import os
import sys
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import uvloop
from msgspec import Struct
from msgspec.structs import fields
from tqdm import tqdm

from rollout.api.arguments import generate_command
from rollout.api.assembly import Assembly
from rollout.cli.sample_files import Entry, Output, read_prompts
from rollout.engine.processes import WHOLE_HOST
from rollout.engine.start import Running, start_with_text
from rollout.engine.text import Text
from rollout.protocol.commands import Generate, GetStatus, Group, Prepare
from rollout.protocol.errors import InvalidRequest, RolloutError, some_of
from rollout.protocol.options import EngineOptions
from rollout.protocol.params import SamplingParams, sample_seed
from rollout.protocol.results import Sample

_HELD_SAMPLES = 32_768  # that may wait in memory behind an earlier, longer one
_progress = partial(tqdm, mininterval=0.2 if sys.stderr.isatty() else 10, smoothing=0)


class _Run:
    def __init__(self, engine: Running, text: Text | None, params: SamplingParams, chat: bool, output: Output) -> None:
        self._engine, self._text, self._params, self._chat, self._output = engine, text, params, chat, output

    async def prompt_ids(self, entry: Entry) -> list[int]:
        await asyncio.sleep(0)  # or checking a long file of token ids would hold up Ctrl-C
        prompt, tools = entry.prompt, entry.fields.get("tools")
        prompt = [{"role": "user", "content": prompt}] if self._chat and isinstance(prompt, str) else prompt
        try:
            if tools and self._text and isinstance(prompt[0], dict):
                prompt = self._text.encode_chat(prompt, tools)
            started = await self._engine.call(Prepare(generate=generate_command([prompt], None, None)))
        except Exception as error:  # a template is code, and can raise anything
            raise InvalidRequest(f"{entry.place}: {str(error).replace('prompts[0]', 'the prompt')}") from None
        return list(started.samples[0].prompt_ids)

    async def sample_all(self, entries: Iterator[Entry], batch: int, bar: tqdm) -> None:
        n, written = self._params.n, self._output.endings.total()
        room, tasks = asyncio.Semaphore(2 * batch // n + 2), deque[asyncio.Task[Any]]()
        try:
            for entry in entries:
                await room.acquire()
                siblings = range(max(0, written - n * entry.number), n)
                tasks.append(asyncio.create_task(self._sample(entry, siblings, bar)))
                tasks[-1].add_done_callback(lambda _: room.release())
                while tasks and (tasks[0].done() or len(tasks) > (_HELD_SAMPLES + 2 * batch) // n):
                    self._output.write(*await tasks.popleft())
            while tasks:
                self._output.write(*await tasks.popleft())
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _sample(self, entry: Entry, siblings: range, bar: tqdm) -> tuple[list[bytes], list[Any]]:
        """Lines and finish reasons, from the seeds that one call with all the prompts would derive."""
        ids, assembly = await self.prompt_ids(entry), Assembly()
        seeds = (sample_seed(self._params.seed, entry.number, sibling) for sibling in siblings)
        group = Group([Sample(request_id="", prompt_index=0, prompt_ids=ids, seed=seed) for seed in seeds])
        async for event in self._engine.generate(Generate(prompts=[group], params=self._params)):
            assembly.add(event)
        bar.update(len(siblings))
        lines = [self._output.line(entry, *pair) for pair in zip(siblings, assembly.samples, strict=True)]
        return lines, [sample.finish_reason for sample in assembly.samples]


def _flags_of(kind: type[Struct], flags: dict[str, Any]) -> dict[str, Any]:
    return {name: flags[name] for name in kind.__struct_fields__ if name in flags}


async def _generate(flags: dict[str, Any], params: SamplingParams, total: int, output: Output) -> None:
    # The default can depend on the free memory, which a resumed run must not.
    flags = flags | {"max_model_len": flags["max_model_len"] or output.earlier_settings().get("max_model_len")}
    options = EngineOptions.parse(**_flags_of(EngineOptions, flags))
    entries = partial(read_prompts, flags["prompts"], flags["prompt_key"])
    engine, text = await start_with_text(options, WHOLE_HOST)
    try:
        status, run = await engine.call(GetStatus()), _Run(engine, text, params, flags["chat"], output)
        chosen = {f.name: value for f in fields(params) if (value := getattr(params, f.name)) != f.default}
        chosen |= {"weights": status.fingerprint, "dtype": status.dtype, "max_model_len": status.max_model_len}
        chosen |= {name: flags[name] for name in ("tokenizer", "prompt_key", "chat") if flags[name]}
        output.settings = json.loads(json.dumps(chosen))  # as they will read back
        first = (written := output.resume(entries(), params.n)) // params.n
        checking = _progress(islice(entries(), first, total), "Checking", total - first, unit=" prompts", delay=2)
        if long := [entry.place for entry in checking if len(await run.prompt_ids(entry)) >= status.max_model_len]:
            print(f"Too long for max_model_len, so their samples will be errors: {some_of(long, 3)}", file=sys.stderr)
        with _progress(desc="Generating", total=total * params.n, initial=written, unit=" samples") as bar:
            await run.sample_all(islice(entries(), first, total), options.max_running * options.dp_size, bar)
    finally:
        await engine.close()
    if output.endings.total() != total * params.n:
        raise InvalidRequest(f"{flags['prompts']} was shortened during the run")
    endings = ", ".join(f"{count} {ending}" for ending, count in output.endings.most_common())
    print(f"{flags['output']} has {total * params.n} samples ({endings}). {written} were there already.")


def run_generate(flags: dict[str, Any]) -> None:
    params = SamplingParams(**_flags_of(SamplingParams, flags))
    paths = [path for path in (flags["prompts"], flags["output"]) if os.path.exists(path)]
    if odd := [path for path in paths if not os.path.isfile(path)]:
        raise InvalidRequest(f"{odd[0]} must be an ordinary file, since it is read more than once")
    if len(paths) == 2 and os.path.samefile(*paths):
        raise InvalidRequest(f"{flags['output']} is the file of prompts itself. Name another output")
    try:
        if not (total := sum(1 for _ in read_prompts(flags["prompts"], flags["prompt_key"]))):
            raise InvalidRequest(f"{flags['prompts']} has no prompts")
        with open(flags["output"], "a+b") as file:
            uvloop.run(_generate(flags, params, total, Output(file)))
    except OSError as error:
        raise RolloutError(f"{error.filename or flags['output']}: {error.strerror}") from error
