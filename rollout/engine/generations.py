"""The one request path: prompts in, events out."""

import asyncio
import secrets
from collections import Counter
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any

from rollout.engine.ranks import Ranks
from rollout.engine.text import Text, TextStream
from rollout.protocol.commands import Generate, Progress, Prompt, Started
from rollout.protocol.errors import InvalidRequest, some_of
from rollout.protocol.params import SamplingParams, sample_seed
from rollout.protocol.ranks import Cancel, Ready, Request, Submit
from rollout.protocol.results import Sample, SampleDelta

MAX_SAMPLES = 1_000_000  # in one call


@dataclass
class _Job:
    """One call."""

    streams_tokens: bool
    unfinished: dict[int, "_Track"] = field(default_factory=dict)  # by sample id
    outbox: list[SampleDelta] = field(default_factory=list)
    changed: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass
class _Track:
    job: _Job
    index: int
    request_id: str
    text: TextStream | None
    gathered: SampleDelta | None = None  # for a caller that wants whole samples


class Generations:
    def __init__(self, ranks: Ranks, ready: Ready, text: Text | None) -> None:
        self._ranks, self._info, self._eos_ids, self._text = ranks, ready.info, ready.eos_ids, text
        self._tracks: dict[int, _Track] = {}
        self._requests: dict[str, set[int]] = {}  # the unfinished samples of each request id
        self._next_id = 0
        self._in_order = asyncio.Lock()  # an abort must not overtake a request that is being tokenised
        ranks.on_outputs = self._deliver
        ranks.ended.add_done_callback(self._wake_all)

    async def run(self, command: Generate) -> AsyncGenerator[Started | Progress]:
        """Closing the generator early aborts what is unfinished."""
        job = _Job(streams_tokens=command.stream == "tokens")
        try:
            async with self._in_order:
                samples, requests = self._register(job, command, await self._tokenise(command.prompts))
                accepted = self._ranks.ask_loop(Submit(requests, command.refuse_if_asleep))
            await accepted
            yield Started(samples)
            while job.unfinished or job.outbox:
                if job.outbox:
                    deltas, job.outbox = job.outbox, []
                    yield Progress(deltas)
                else:
                    self._ranks.check()
                    job.changed.clear()
                    await job.changed.wait()
        finally:
            self._withdraw(list(job.unfinished))

    async def abort(self, request_ids: list[str] | None) -> None:
        async with self._in_order:
            ids = self._tracks if request_ids is None else (i for r in request_ids for i in self._requests.get(r, ()))
            aborted = self._ranks.ask_loop(Cancel(list(ids)))
        await aborted

    async def _tokenise(self, prompts: list[Prompt]) -> list[list[int]]:
        def token_ids(index: int, prompt: Prompt) -> list[int]:
            ids: Any = prompt
            if _is_text(prompt):
                ids = self._require_text(f"prompts[{index}]").encode(index, prompt)
            if not ids:
                raise InvalidRequest(f"prompts[{index}] is empty")
            if set(map(type, ids)) != {int} or min(ids) < 0 or max(ids) >= self._info.vocab_size:
                raise InvalidRequest(f"prompts[{index}] must be token ids from 0 to {self._info.vocab_size - 1}")
            return list(ids)

        def all_ids() -> list[list[int]]:
            result: list[list[int]] = []
            for index, prompt in enumerate(prompts):  # trainers repeat a prompt for each of its samples
                result.append(result[-1] if index and prompt == prompts[index - 1] else token_ids(index, prompt))
            return result

        return await asyncio.to_thread(all_ids) if len(prompts) > 64 or any(map(_is_text, prompts)) else all_ids()

    def _require_text(self, what: str) -> Text:
        if not self._text:
            raise InvalidRequest(f"{what} needs a tokenizer, and the model has none. Set the `tokenizer` option")
        return self._text

    def _checked(self, command: Generate) -> tuple[list[SamplingParams], list[str]]:
        count, params, ids = len(command.prompts), command.params, command.request_ids
        params = params if isinstance(params, list) else [params] * count
        ids = [secrets.token_hex(8) for _ in range(count)] if ids is None else ids
        for name, given in (("params", params), ("request_ids", ids)):
            if len(given) != count:
                raise InvalidRequest(f"{name} has {len(given)} entries for {count} prompts")
        if taken := [id for id, uses in Counter(ids).items() if uses > 1 or id in self._requests]:
            raise InvalidRequest(f"request_ids are repeated or still running: {some_of(taken)}")
        if sum(each.n for each in params) > MAX_SAMPLES:
            raise InvalidRequest(f"One call may ask for at most {MAX_SAMPLES} samples (prompts × n)")
        for each in set(params):
            if each.stop:
                self._require_text("stop")
            if max(each.stop_token_ids or (), default=0) >= self._info.vocab_size:
                raise InvalidRequest(f"stop_token_ids must be from 0 to {self._info.vocab_size - 1}")
        return params, ids

    def _register(self, job: _Job, command: Generate, prompts: list[list[int]]) -> tuple[list[Sample], list[Request]]:
        samples: list[Sample] = []
        requests, limit = [], self._info.max_model_len
        for index, (prompt, params, request_id) in enumerate(zip(prompts, *self._checked(command), strict=True)):
            seed_index = 0 if isinstance(command.params, list) else index
            seeds = [sample_seed(params.seed, seed_index, sibling) for sibling in range(params.n)]
            first_index, first_id = len(samples), self._next_id
            samples += (
                Sample(request_id=request_id, prompt_index=index, prompt_ids=[] if sibling else prompt, seed=seed)
                for sibling, seed in enumerate(seeds)
            )
            if len(prompt) >= limit:
                error = f"The prompt has {len(prompt)} tokens, which leaves no room under max_model_len={limit}"
                job.outbox += (
                    SampleDelta(index=i, finish_reason="error", error=error) for i in range(first_index, len(samples))
                )
                continue

            stops, special = tuple(params.stop or ()), self._text.special_ids if self._text else {}
            streamed = job.streams_tokens or bool(stops)
            self._next_id += params.n
            self._requests[request_id] = set(range(first_id, self._next_id))
            for sibling in range(params.n):
                stream = TextStream(self._text, stops) if streamed and self._text else None
                track = _Track(job, first_index + sibling, request_id, stream)
                self._tracks[first_id + sibling] = job.unfinished[first_id + sibling] = track
            stop_ids = {*(params.stop_token_ids or ()), *(() if params.ignore_eos else self._eos_ids)}
            stop_ids.update(special[stop] for stop in stops if stop in special)  # these never show in the text
            requests.append(Request(first_id, prompt, params, seeds, stop_ids, streamed))
        return samples, requests

    def _deliver(self, deltas: list[SampleDelta]) -> None:
        overshot = []
        for delta in deltas:
            sample_id = delta.index
            if not (track := self._tracks.get(sample_id)):
                continue
            delta.index, still_running = track.index, not delta.finish_reason
            self._add_text(track, delta)
            if track.gathered:
                track.gathered.add(delta)
            if delta.finish_reason or track.job.streams_tokens:
                track.job.outbox.append(track.gathered or delta)
                track.job.changed.set()
            else:
                track.gathered = track.gathered or delta
            if delta.finish_reason and still_running:
                overshot.append(sample_id)
            if delta.finish_reason:
                self._forget(sample_id)
        if overshot:
            self._ranks.ask_loop(Cancel(overshot))

    def _add_text(self, track: _Track, delta: SampleDelta) -> None:
        if not track.text:
            delta.text = self._text.decode(delta.token_ids) if self._text else ""
            return
        for count, token in enumerate(delta.token_ids, 1):
            delta.text += track.text.push(token)
            if track.text.stopped:
                delta.truncate(count)
                delta.finish_reason, delta.error = "stop", None
                break
        if delta.finish_reason:
            delta.text += track.text.flush()

    def _wake_all(self, _: object) -> None:
        for track in self._tracks.values():
            track.job.changed.set()

    def _forget(self, sample_id: int) -> None:
        track = self._tracks.pop(sample_id)
        del track.job.unfinished[sample_id]
        self._requests[track.request_id].remove(sample_id)
        if not self._requests[track.request_id]:
            del self._requests[track.request_id]

    def _withdraw(self, sample_ids: list[int]) -> None:
        for sample_id in sample_ids:
            self._forget(sample_id)
        if sample_ids and not self._ranks.ended.done():
            self._ranks.ask_loop(Cancel(sample_ids))


def _is_text(prompt: Prompt) -> bool:
    return bool(prompt) and (isinstance(prompt, str) or isinstance(prompt[0], dict))
