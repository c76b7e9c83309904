"""The routes of recordings: the trainer's, which are native, and the agent's, which are those of the chat APIs."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from aiohttp import web

from rollout.protocol.commands import Generate, GetStatus, Prepare
from rollout.protocol.policies import unknown_policy_error
from rollout.protocol.recordings import (
    CloseRecording,
    OpenedRecording,
    OpenRecording,
    ReadRecording,
    Recorded,
    RenewRecording,
)
from rollout.protocol.versions import restarted_error
from rollout.server import native
from rollout.server.compat import anthropic
from rollout.server.compat.chat_request import tokenizer_of
from rollout.server.compat.openai.chat import ChatBody, chat_completions
from rollout.server.compat.openai.models import model_card
from rollout.server.compat.openai.responses import ResponsesBody, create_response
from rollout.server.recordings.recorder import RequestRecorder
from rollout.server.recordings.store import RECORDINGS
from rollout.server.route import Route, json_reply
from rollout.server.state import state_of

_BASE_PATH = "/recordings/{name}/v1"

RecordedHandler = Callable[[web.Request, RequestRecorder], Awaitable[web.StreamResponse]]


async def _open(request: web.Request) -> web.Response:
    command = await native.read_command(request, OpenRecording)
    state = await state_of(request)
    tokenizer_of(state)
    if state.engine.epoch < command.least_epoch:
        raise restarted_error()
    await state.engine.call(Prepare(generate=Generate(prompts=[[0]], params=command.params)))  # which checks them
    if (policy := command.params.policy) is not None:
        policies = (await state.engine.call(GetStatus())).policies
        if policy not in policies:
            raise unknown_policy_error(policy, policies)
    recordings = request.app[RECORDINGS]
    recording_id = recordings.open(command)
    path = _BASE_PATH.format(name=recording_id)
    return native.reply(request, OpenedRecording(recording_id, path, recordings.get(recording_id).api_key))


async def _renew(request: web.Request) -> web.Response:
    command = await native.read_command(request, RenewRecording)
    request.app[RECORDINGS].get(command.recording_id).renew()
    return native.reply(request, None)


async def _read(request: web.Request) -> web.Response:
    command = await native.read_command(request, ReadRecording)
    recording = request.app[RECORDINGS].get(command.recording_id)
    recording.renew()
    return native.reply(request, await recording.read())


async def _close(request: web.Request) -> web.Response:
    command = await native.read_command(request, CloseRecording)
    request.app[RECORDINGS].close(command.recording_id)
    return native.reply(request, None)


async def _record(handler: RecordedHandler, request: web.Request) -> web.StreamResponse:
    state = await state_of(request)
    recording = request.app[RECORDINGS].of_agent(request)
    request_bytes = len(await request.read())
    with recording.room_for_turn(request_bytes), RequestRecorder(state, recording, request_bytes) as recorder:
        return await handler(request, recorder)


async def _list_models(request: web.Request) -> web.Response:
    """Lists the recording's policy alone, since its agent can have no other."""
    policy = request.app[RECORDINGS].of_agent(request).settings.params.policy
    return json_reply({"object": "list", "data": [model_card(await state_of(request), policy)]})


async def _create_response(request: web.Request, recorder: RequestRecorder) -> web.StreamResponse:
    return await create_response(request, recorder, request.app[RECORDINGS].of_agent(request).responses)


def _recorded_route(path: str, handler: RecordedHandler, body: Any) -> Route:
    return Route("POST", _BASE_PATH + path, partial(_record, handler), "recording", body, generates=True)


TRAINER_ROUTES = [
    Route("POST", OpenRecording.route, _open, "api", OpenRecording, OpenedRecording),
    Route("POST", RenewRecording.route, _renew, "api", RenewRecording, None),
    Route("POST", ReadRecording.route, _read, "api", ReadRecording, Recorded),
    Route("POST", CloseRecording.route, _close, "api", CloseRecording, None),
]

# Anthropic's clients add /v1 to a base URL, and OpenAI's do not. With both spellings, one URL serves all.
_MESSAGES_PATHS = ("/messages", "/v1/messages")

AGENT_ROUTES = [
    _recorded_route("/chat/completions", chat_completions, ChatBody),
    _recorded_route("/responses", _create_response, ResponsesBody),
    *(_recorded_route(path, anthropic.create_message, anthropic.MessagesBody) for path in _MESSAGES_PATHS),
    *(
        Route(
            "POST", f"{_BASE_PATH}{path}/count_tokens", anthropic.count_tokens, "recording", anthropic.CountTokensBody
        )
        for path in _MESSAGES_PATHS
    ),
    Route("GET", f"{_BASE_PATH}/models", _list_models, "recording"),
]
