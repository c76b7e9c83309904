"""The native routes: one for each command, in JSON or msgpack."""

import contextlib
from functools import partial
from typing import TypeVar

import msgspec
from aiohttp import web

from rollout.client.collector import all_samples, deltas_of
from rollout.protocol.codec import JSON, MSGPACK, Failed, Finished, Format
from rollout.protocol.commands import (
    Abort,
    Command,
    FlushCache,
    Generate,
    GetStatus,
    Pause,
    Prepare,
    Resume,
    Sleep,
    Started,
    Wake,
)
from rollout.protocol.errors import EngineUnavailable, Failure, InvalidRequest, RolloutError
from rollout.protocol.outputs import Sample, SampleDelta, SyncReport
from rollout.protocol.scoring import Scores, ScoreSequences, scores_of
from rollout.protocol.sync_commands import (
    DropPolicy,
    GetSchema,
    LoadFromDisk,
    NewVersion,
    Snapshot,
    SyncAbort,
    SyncBegin,
    SyncCommit,
    SyncConnect,
    SyncHold,
    SyncPrepare,
    SyncPut,
    SyncStage,
)
from rollout.server.admission import STOPPING, AdmissionController, Events
from rollout.server.auth import KEYS
from rollout.server.query import check_query, commands_for
from rollout.server.request_body import holds_bucket, read_bucket
from rollout.server.route import Access, Route
from rollout.server.state import STATE, state_of

# The commands that have one reply, and the key that each needs. Without an admin key, the API key opens all.
CALLS: dict[type[Command], Access] = {
    Abort: "api",
    Pause: "admin",
    Resume: "admin",
    Sleep: "admin",
    Wake: "admin",
    FlushCache: "admin",
    GetStatus: "api",
    GetSchema: "api",
    Prepare: "api",
    SyncBegin: "admin",
    SyncStage: "admin",
    SyncConnect: "admin",
    SyncPut: "admin",
    SyncHold: "admin",
    SyncPrepare: "admin",
    SyncCommit: "admin",
    SyncAbort: "admin",
    LoadFromDisk: "admin",
    Snapshot: "admin",
    DropPolicy: "admin",
}

CommandT = TypeVar("CommandT", bound=Command | ScoreSequences)


class Samples(msgspec.Struct):
    """The reply to a generation that is not streamed."""

    samples: list[Sample]


def _request_format(request: web.Request) -> Format:
    return MSGPACK if request.content_type.endswith("msgpack") else JSON


def _reply_format(request: web.Request) -> Format:
    accepted = request.headers.get("Accept", "")
    if "msgpack" in accepted:
        return MSGPACK
    if "json" in accepted:
        return JSON
    return _request_format(request)


def reply(request: web.Request, value: object, status: int = 200) -> web.Response:
    format = _reply_format(request)
    return web.Response(body=format.encode(value), status=status, content_type=format.content_type)


def refusal(request: web.Request, failure: Failure, status: int) -> web.Response:
    return reply(request, Failed(failure), status)


async def read_command(request: web.Request, kind: type[CommandT]) -> CommandT:
    check_query(kind, request.query)
    format = _request_format(request)
    if holds_bucket(request):
        return format.decode(await read_bucket(request), kind)
    body = await request.read() or format.encode({})
    return format.decode(body, kind)


async def health(request: web.Request) -> web.Response:
    """Answers at once, with status 503 unless the engine is running."""
    if not request.app[STATE].done():
        raise EngineUnavailable("The engine is starting")
    engine = (await state_of(request)).engine
    if engine.stopping or engine.ended.done():
        raise EngineUnavailable("The engine has stopped")
    return reply(request, {})


async def call(kind: type[Command], request: web.Request) -> web.Response:
    """Runs the command in a request's body, with any that its query adds, and answers with the last reply."""
    command = await read_command(request, kind)
    state = await state_of(request)
    if command == Abort():  # everyone's samples
        request.app[KEYS].check(request, "admin")
    if isinstance(command, NewVersion) and command.policy in state.live_names:
        raise InvalidRequest(f"policy cannot be {command.policy!r}, since that is the live policy's name as a `model`")
    for each in commands_for(command, request.query):
        result = await state.engine.call(each)
    if isinstance(result, SyncReport) and result.policy is None:
        state.versions.native_sync_committed(result.version)
    return reply(request, result)


async def generate(request: web.Request) -> web.StreamResponse:
    """Answers with all the samples, or with a stream of the engine's events."""
    command = await read_command(request, Generate)
    state = await state_of(request)
    await state.versions.wait_until_servable()  # an SGLang trainer may be between two buckets
    async with state.engine.generation(command) as events:
        if command.stream:
            return await _stream(request, state.engine, events)
        return reply(request, Samples(await all_samples(events)))


async def score(request: web.Request) -> web.Response:
    """Answers with the score of each sequence."""
    command = await read_command(request, ScoreSequences)
    state = await state_of(request)
    await state.versions.wait_until_servable()
    async with state.engine.generation(command.to_generate()) as events:
        return reply(request, Scores(scores_of(await all_samples(events))))


async def _stream(request: web.Request, engine: AdmissionController, events: Events) -> web.StreamResponse:
    started = await anext(events)  # before the headers, so that a refusal still gets its own status
    assert isinstance(started, Started)
    format = _reply_format(request)
    response = web.StreamResponse(headers={"Content-Type": format.stream_type})
    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        await response.write(format.frame(format.encode(started)))
        num_unfinished = len(started.samples)
        ending = b""
        last: Finished | Failed = Finished()
        try:
            async for event in events:
                deltas = deltas_of(event)
                if engine.stopping:
                    _mark_aborts_as_stopping(deltas)
                num_unfinished -= sum(1 for delta in deltas if delta.finish_reason)
                frame = format.frame(format.encode(event))
                if num_unfinished:
                    await response.write(frame)
                else:  # it shares the last write
                    ending = frame
        except RolloutError as error:
            last = Failed(Failure.of(error))
        await response.write_eof(ending + format.frame(format.encode(last)))
    return response


def _mark_aborts_as_stopping(deltas: list[SampleDelta]) -> None:
    """Says why samples were aborted, so that a client with other replicas goes on with them there."""
    for delta in deltas:
        if delta.finish_reason == "abort":
            delta.error = STOPPING


ROUTES = [
    Route("GET", "/health", health, "open"),
    Route("GET", GetStatus.route, partial(call, GetStatus), "api", reply=GetStatus.reply),
    Route("POST", Generate.route, generate, "api", Generate, Samples, generates=True),
    Route("POST", ScoreSequences.route, score, "api", ScoreSequences, Scores, generates=True),
    *(Route("POST", kind.route, partial(call, kind), access, kind, kind.reply) for kind, access in CALLS.items()),
]
