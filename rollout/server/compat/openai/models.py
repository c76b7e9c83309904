"""The names that `model` may have, and the routes that list them."""

import time
from typing import Any

from aiohttp import web

from rollout.protocol.commands import GetStatus
from rollout.protocol.errors import some_of
from rollout.server.route import json_reply
from rollout.server.state import ServerState, state_of

_START_TIME = int(time.time())


async def policy_named(state: ServerState, model: str) -> str | None:
    """Returns the named policy that `model` stands for, or None for the live one. Any other name gets a 404."""
    if model in state.live_names:
        return None
    policies = (await state.engine.call(GetStatus())).policies
    if model not in policies:
        served = some_of([repr(name) for name in (state.model_name, *policies)])
        raise web.HTTPNotFound(text=f"model {model!r:.200} is not served here. The choices are {served}")
    return model


def model_card(state: ServerState, policy: str | None) -> dict[str, Any]:
    card = {
        "id": policy or state.model_name,
        "object": "model",
        "created": _START_TIME,
        "owned_by": "rollout",
        "root": state.engine_options.model,
        "max_model_len": state.info.max_model_len,
    }
    return card | {"parent": state.model_name} if policy else card


async def list_models(request: web.Request) -> web.Response:
    state = await state_of(request)
    policies = (await state.engine.call(GetStatus())).policies
    return json_reply({"object": "list", "data": [model_card(state, policy) for policy in (None, *policies)]})


async def get_model(request: web.Request) -> web.Response:
    state = await state_of(request)
    return json_reply(model_card(state, await policy_named(state, request.match_info["name"])))
