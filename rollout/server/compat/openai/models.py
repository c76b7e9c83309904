"""The names that `model` may have, and the routes that list them."""

import time
from typing import Any

from aiohttp import web

from rollout.server.route import json_reply
from rollout.server.state import ServerState, state_of

_START_TIME = int(time.time())


def check_model(state: ServerState, name: str) -> None:
    if name not in (state.model_name, state.engine_options.model, "default"):
        raise web.HTTPNotFound(text=f"model {name!r:.200} is not served here, but {state.model_name!r} is")


def _model_card(state: ServerState) -> dict[str, Any]:
    return {
        "id": state.model_name,
        "object": "model",
        "created": _START_TIME,
        "owned_by": "rollout",
        "root": state.engine_options.model,
        "max_model_len": state.info.max_model_len,
    }


async def list_models(request: web.Request) -> web.Response:
    state = await state_of(request)
    return json_reply({"object": "list", "data": [_model_card(state)]})


async def get_model(request: web.Request) -> web.Response:
    state = await state_of(request)
    check_model(state, request.match_info["name"])
    return json_reply(_model_card(state))
