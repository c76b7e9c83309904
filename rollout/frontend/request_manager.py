"""Runs the generations of one replica: sends their requests to the engine core, and turns its outputs into events."""

import asyncio
import copy
from collections.abc import AsyncGenerator, Iterable, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from rollout.frontend.detokenizer import Detokenizer
from rollout.frontend.input_processor import InputProcessor
from rollout.frontend.observer import EndedSample
from rollout.frontend.prompt_score import PromptScore
from rollout.frontend.stream_pacer import StreamPacer
from rollout.frontend.tokenizer import Tokenizer
from rollout.frontend.worker_client import WorkerClient
from rollout.protocol.commands import Generate, Progress, Started
from rollout.protocol.errors import RolloutError
from rollout.protocol.outputs import Completion, FinishReason, SampleDelta
from rollout.protocol.request_tracker import OutputStream, RequestTracker
from rollout.protocol.requests import SampleState, TokenizedRequest, to_started
from rollout.protocol.worker import Cancel, Outputs, Request, Submit

_SAMPLES_AT_ONCE = 128  # that get their tokens in one turn of the event loop


@dataclass(eq=False)
class _Call:
    """One `generate`."""

    stream: OutputStream
    streams_tokens: bool  # otherwise its caller gets each sample whole
    sample_ids: list[int] = field(default_factory=list)  # of all that went to the engine core


@dataclass(slots=True)
class _RunningSample:
    """What the frontend keeps of a sample while the engine core runs it."""

    call: _Call
    index: int  # in its call
    request: TokenizedRequest
    detokenizer: Detokenizer | None = None
    length_error: str | None = None  # what it ends with in place of "length", if a limit that nobody set would cut it
    token_ids: list[int] = field(default_factory=list)  # that its caller has, for the observer
    may_stop: Mapping[int, bool] | None = None  # which tokens may complete one of its stop strings
    held: SampleDelta | None = None  # the tokens that have come, and have not been detokenised
    gathered: SampleDelta | None = None  # the detokenised ones, for a caller that wants whole samples
    is_new: bool = True  # none of its tokens has come yet
    is_scoring: bool = False
    prompt_score: PromptScore | None = None  # it goes with the first delta
    fills: PromptScore | None = None  # if set, this only computes that, and the caller knows nothing of it
    version: int | None = None  # of the last of `token_ids`

    def ended(self, reason: FinishReason) -> EndedSample:
        return EndedSample(self.request.prompt_ids, self.request.params, self.token_ids, reason, self.version)

    def add_text_and_stop(self, delta: SampleDelta) -> None:
        """Adds to a delta what workers do not know: its text, its stop, and whose limit has cut it."""
        ends_with_stop_token = delta.finish_reason == "stop" and bool(delta.token_ids)
        if ends_with_stop_token:
            delta.stop_reason = delta.token_ids[-1]
        if detokenizer := self.detokenizer:
            count = detokenizer.add(delta.token_ids, bool(delta.finish_reason), ends_with_stop_token)
            delta.text = detokenizer.take()
            if detokenizer.stop:
                delta.truncate(count)
                delta.finish_reason = "stop"
                delta.stop_reason = detokenizer.stop
                delta.error = None
        if delta.finish_reason == "length" and self.length_error:
            delta.finish_reason = "error"
            delta.error = self.length_error


class RequestManager:
    """Owns the samples that one replica is running, with their detokenizers. It runs on the frontend's event loop.

    A sample has two numbers. The engine core knows its sample id, which is unique in this replica. Its caller knows
    its index in the call.

    Tokens are held as they come, and are detokenised together when the sample ends, when one of them may complete a
    stop string, when the pacer lets streams have them, or when the engine stops drawing.
    """

    def __init__(self, workers: WorkerClient, tokenizer: Tokenizer | None) -> None:
        self._workers = workers
        self._info = workers.ready[0].info
        self._tokenizer = tokenizer
        self._eos_ids = set(workers.ready[0].eos_ids)
        # A model tuned on chats may have its end of turn only in the tokenizer.
        if tokenizer and tokenizer.eos_id is not None:
            self._eos_ids.add(tokenizer.eos_id)
        self._input_processor = InputProcessor(self._info, tokenizer, self._eos_ids)
        self._constraints = self._input_processor.constraints
        self._core_has_vocabulary = False
        self._tracker = RequestTracker()
        self._running: dict[int, _RunningSample] = {}  # by sample id
        self._sample_ids: dict[str, range] = {}  # of each running request; some may have finished
        self._next_sample_id = 0
        self._num_unaccepted = 0  # samples that are on their way to the engine core
        self._due: list[int] = []  # the ids of streamed samples that may have held tokens
        self._has_due = asyncio.Event()
        self._streaming = asyncio.create_task(self._stream_in_rounds())
        self._streaming.add_done_callback(workers.stop_if_failed)
        workers.on_outputs = self._on_outputs
        workers.ended.add_done_callback(self._on_workers_ended)

    @property
    def unfinished_samples(self) -> int:
        """Counts the unfinished samples of the calls that have had their `Started`."""
        return self._tracker.num_unfinished - self._num_unaccepted

    async def generate(self, command: Generate) -> AsyncGenerator[Started | Progress]:
        """Yields a call's events. Closing the generator early aborts what is unfinished."""
        call = _Call(OutputStream(self._tracker), streams_tokens=command.stream == "tokens")
        try:
            if grammars := command.grammars:
                await self._tracker.before_submission(self._constraints.check(grammars), command.request_ids)
            async with self._tracker.submission_lock:
                requests = await self._tokenize(command)
                submit = Submit(self._register(call, requests), command.refuse_if_asleep, command.least_epoch)
                self._add_vocabulary(submit)
                accepted = self._workers.ask_core(submit)
            await self._wait_until_accepted(accepted, len(call.stream.unfinished))
            yield to_started(requests)
            async for progress in call.stream:
                yield progress
        finally:
            self._close(call)

    async def prepare(self, command: Generate) -> Started:
        """Returns the `Started` that `generate` would yield, and runs nothing."""
        await self._constraints.check(command.grammars)
        requests = await self._tokenize(command)
        for request in requests:
            for sample in request.samples:
                if sample.output.token_ids and not sample.output.finish_reason:
                    self._start_detokenizer(request, sample.output)
        return to_started(requests)

    async def abort(self, request_ids: list[str] | None) -> None:
        """Has the engine core finish these requests, or all. Their last deltas come the usual way."""
        await self._tracker.wait_for_checks(request_ids)
        async with self._tracker.submission_lock:
            aborted = self._workers.ask_core(Cancel(self._running_sample_ids(request_ids)))
        await aborted

    def flush_streams(self) -> None:
        """Gives every stream its held tokens, without waiting for the pacer."""
        self._release([sample_id for sample_id, sample in self._running.items() if sample.call.streams_tokens])

    async def _tokenize(self, command: Generate) -> list[TokenizedRequest]:
        self._tracker.check_new_ids(command.request_ids)
        return await self._input_processor.process(command)

    def _add_vocabulary(self, submit: Submit) -> None:
        """Sends the vocabulary along with the first grammar."""
        if not self._core_has_vocabulary and any(r.constraint and r.constraint.grammar for r in submit.requests):
            submit.vocabulary = self._constraints.vocabulary
            self._core_has_vocabulary = True

    async def _wait_until_accepted(self, accepted: asyncio.Future[None], num_samples: int) -> None:
        self._num_unaccepted += num_samples
        try:
            await accepted
        finally:
            self._num_unaccepted -= num_samples

    def _register(self, call: _Call, requests: list[TokenizedRequest]) -> list[Request]:
        """Tracks a call's requests, and returns the engine core's messages for those that have samples to run."""
        messages = []
        for request in requests:
            first_id = self._next_sample_id
            register = self._register_samples if request.scored_ids is None else self._register_score
            to_run = register(call, request)
            if not to_run:
                continue
            if request.params.prompt_logprobs and to_run[0] is request.samples[0] and not to_run[0].output.token_ids:
                messages += self._register_prompt_score(request, self._running[first_id])
            messages.append(self._core_request(request, to_run, first_id, call.streams_tokens))
            self._sample_ids[request.request_id] = range(first_id, self._next_sample_id)
        return messages

    def _track(self, sample: _RunningSample) -> int:
        """Gives a sample its id, and returns that."""
        sample_id = self._next_sample_id
        self._next_sample_id += 1
        self._running[sample_id] = sample
        sample.call.sample_ids.append(sample_id)
        return sample_id

    def _register_score(self, call: _Call, request: TokenizedRequest) -> list[SampleState]:
        """Does for a score what `_register_samples` does for samples."""
        (index,) = call.stream.add(request)
        if not request.scored_ids:
            call.stream.put(SampleDelta(index=index, finish_reason="length"))
            return []
        self._track(_RunningSample(call, index, request, is_scoring=True))
        return request.samples

    def _register_prompt_score(self, request: TokenizedRequest, first_sibling: _RunningSample) -> list[Request]:
        """Returns the score that gives a request its `prompt_logprobs`. The scheduler runs it before the samples."""
        prompt_score = PromptScore(request)
        first_sibling.prompt_score = prompt_score
        if not prompt_score.has_tokens:
            return []
        score = _RunningSample(first_sibling.call, -1, request, fills=prompt_score)
        return [prompt_score.core_request(self._track(score))]

    def _register_samples(self, call: _Call, request: TokenizedRequest) -> list[SampleState]:
        """Gives sample ids to the samples that have to run, and returns them. It ends the others at once."""
        room = self._info.max_model_len - len(request.prompt_ids)
        max_tokens = request.params.max_tokens
        if max_tokens and max_tokens <= room:
            room = max_tokens
            length_error = None
        else:
            length_error = self._info.lowered_limit_error

        to_run = []
        for index, sample in zip(call.stream.add(request), request.samples, strict=True):
            output = sample.output
            if output.finish_reason:
                ending = SampleDelta(
                    index=index, finish_reason=output.finish_reason, stop_reason=output.stop_reason, error=output.error
                )
                call.stream.put(ending)
                continue
            detokenizer = self._start_detokenizer(request, output)
            running = _RunningSample(call, index, request, detokenizer, length_error, output.token_ids.copy())
            if room <= 0:
                error = self._no_room_error(request, length_error)
                call.stream.put(SampleDelta(index=index, finish_reason="error", error=error))
            elif len(output.token_ids) >= room:
                ending = SampleDelta(index=index, finish_reason="length")
                running.add_text_and_stop(ending)
                call.stream.put(ending)
            else:
                if self._tokenizer and request.params.stop:
                    running.may_stop = self._tokenizer.may_stop(request.params.stop)
                self._track(running)
                to_run.append(sample)
        return to_run

    def _no_room_error(self, request: TokenizedRequest, length_error: str | None) -> str:
        limit = self._info.max_model_len
        error = f"The prompt has {len(request.prompt_ids)} tokens, which leaves no room under max_model_len={limit}"
        return f"{error}. {length_error}" if length_error else error

    def _start_detokenizer(self, request: TokenizedRequest, output: Completion) -> Detokenizer | None:
        """Returns a sample's detokenizer. A resumed sample's text is cut back to what its next tokens cannot change."""
        if not self._tokenizer:
            return None
        detokenizer = self._tokenizer.detokenizer(request.prompt_ids, request.params, self._eos_ids)
        if output.token_ids:
            output.text = detokenizer.resume(output.token_ids)
        return detokenizer

    def _core_request(
        self, request: TokenizedRequest, to_run: list[SampleState], first_id: int, streams_tokens: bool
    ) -> Request:
        """Returns the compact form in which a request goes to the engine core."""
        params = request.params
        if params.tools or params.chat_template_kwargs:  # or they would travel to every worker with every sample
            params = replace(params, tools=None, chat_template_kwargs=None)
        if params.grammar_field:  # likewise; the constraint has the grammar, and the workers need only know of one
            params = replace(params, json_schema=None, regex=None, grammar="")
        stop_ids = self._input_processor.stop_ids(params)
        seeds = [sample.seed for sample in to_run]
        if request.scored_ids:
            prompt_ids = request.prompt_ids
            return Request(first_id, prompt_ids, params, seeds, [request.scored_ids], stop_ids, False, len(prompt_ids))
        outputs = [sample.output.token_ids for sample in to_run]
        streamed = streams_tokens or bool(params.stop)  # only the frontend can find a stop string
        return Request(first_id, request.prompt_ids, params, seeds, outputs, stop_ids, streamed, 0, request.constraint)

    def _on_outputs(self, outputs: Outputs) -> None:
        """Holds the engine core's tokens, and releases the samples that cannot wait."""
        for totals in outputs.totals:
            self._workers.observer.tokens_drawn(totals)
        urgent: list[int] = []
        self._hold_tokens(outputs, urgent)
        for delta in outputs.deltas:
            self._hold_delta(delta, urgent)
        self._release(urgent)
        if self._due:
            self._has_due.set()

    def _hold_tokens(self, outputs: Outputs, urgent: list[int]) -> None:
        """Holds the tokens that have come without a delta. This loop is all the Python that most tokens cost."""
        running = self._running
        version = outputs.version
        for sample_id, token, logprob in zip(outputs.sample_ids, outputs.token_ids, outputs.logprobs, strict=True):
            sample = running.get(sample_id)
            if sample is None:  # its caller has left, or it has run past a stop string
                continue
            held = sample.held
            if held is None:
                held = SampleDelta(index=sample_id)
                self._start_holding(sample, held, urgent)
            held.token_ids.append(token)
            held.logprobs.append(logprob)
            held.weight_versions.append(version)
            if sample.may_stop is not None and sample.may_stop[token]:
                urgent.append(sample_id)

    def _hold_delta(self, delta: SampleDelta, urgent: list[int]) -> None:
        sample = self._running.get(delta.index)
        if sample is None:
            return
        if sample.fills:
            sample.fills.result = delta
            self._forget(delta.index)
            return
        if sample.held is None:
            self._start_holding(sample, delta, urgent)
        else:
            sample.held.add(delta)
        may_stop = sample.may_stop
        if delta.finish_reason or (may_stop is not None and any(map(may_stop.__getitem__, delta.token_ids))):
            urgent.append(delta.index)

    def _start_holding(self, sample: _RunningSample, delta: SampleDelta, urgent: list[int]) -> None:
        sample.held = delta
        if not sample.call.streams_tokens:
            return
        if sample.is_new:  # a stream's first token never waits
            sample.is_new = False
            urgent.append(delta.index)
        else:
            self._due.append(delta.index)

    async def _stream_in_rounds(self) -> None:
        """Releases the tokens of streamed samples at the pacer's rate. Other calls get their turns within a round."""
        pacer = StreamPacer()
        while await self._has_due.wait():
            await pacer.next_round()
            due = self._due
            self._due = []
            self._has_due.clear()
            for start in range(0, len(due), _SAMPLES_AT_ONCE):
                if start:
                    await asyncio.sleep(0)
                self._release(due[start : start + _SAMPLES_AT_ONCE])

    def _release(self, sample_ids: Iterable[int]) -> None:
        """Detokenises these samples' held tokens for their callers, and stops those that have reached a stop string.

        To save a copy, it rewrites `delta.index` in place: from the sample id to the index in the call.
        """
        stopped_by_string = []
        for sample_id in sample_ids:
            sample = self._running.get(sample_id)
            if sample is None or sample.held is None:
                continue
            delta = sample.held
            sample.held = None
            delta.index = sample.index
            if sample.prompt_score:
                sample.prompt_score.add_to(delta)
                sample.prompt_score = None
            core_still_runs_it = not delta.finish_reason
            sample.add_text_and_stop(delta)
            if sample.gathered:
                sample.gathered.add(delta)
            unsent = sample.gathered or delta
            if delta.finish_reason or sample.call.streams_tokens:
                sample.token_ids += unsent.token_ids
                if unsent.weight_versions:
                    sample.version = unsent.weight_versions[-1]
                sample.call.stream.put(unsent)
            else:
                sample.gathered = unsent
            if delta.finish_reason:
                if core_still_runs_it:
                    stopped_by_string.append(sample_id)
                if not sample.is_scoring:
                    self._workers.observer.sample_ended(sample.ended(delta.finish_reason))
                self._forget(sample_id)
        if stopped_by_string and not self._workers.ended.done():
            self._workers.ask_core(Cancel(stopped_by_string, "stop"))

    def _on_workers_ended(self, ended: asyncio.Future[RolloutError]) -> None:
        self._streaming.cancel()
        self._constraints.close()
        for call in {sample.call for sample in self._running.values()}:
            call.stream.fail(copy.copy(ended.result()))  # each caller's error gets its own traceback
        # This is last because it may raise what has ended the engine. Callers still read the tokens before the error.
        self.flush_streams()

    def _running_sample_ids(self, request_ids: list[str] | None) -> list[int]:
        if request_ids is None:
            return list(self._running)
        sample_ids: list[int] = []
        for request_id in request_ids:
            sample_ids += self._sample_ids.get(request_id, ())
        return [sample_id for sample_id in sample_ids if sample_id in self._running]

    def _forget(self, sample_id: int) -> None:
        """Drops a sample that its call's stream no longer counts as unfinished."""
        request_id = self._running.pop(sample_id).request.request_id
        if not self._tracker.is_running(request_id):
            self._sample_ids.pop(request_id, None)

    def _close(self, call: _Call) -> None:
        """Ends a call, and cancels the samples that it leaves unfinished."""
        call.stream.close()
        abandoned = [sample_id for sample_id in call.sample_ids if sample_id in self._running]
        for sample_id in abandoned:
            self._forget(sample_id)
        if abandoned and not self._workers.ended.done():
            self._workers.ask_core(Cancel(abandoned))
