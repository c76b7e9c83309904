"""Words failures as OpenAI does."""

import re
from typing import Any

from aiohttp import web

from rollout.protocol.errors import Failure
from rollout.server.compat.generation import PROMPT_TOO_LONG
from rollout.server.route import json_reply


def _field_named_in(message: str) -> str | None:
    """Finds the field that an error is about. msgspec's messages end with it, and ours begin with it."""
    match = re.search(r"`(?:\$\.)?(\w+)[^`]*`$", message) or re.match(r"([a-z_]+)\b", message)
    return match[1] if match else None


def error_body(failure: Failure, status: int) -> dict[str, Any]:
    error = {
        "message": failure.message,
        "type": "invalid_request_error" if status < 500 else "server_error",
        "param": _field_named_in(failure.message),
        "code": "context_length_exceeded" if PROMPT_TOO_LONG in failure.message else failure.type,
    }
    return {"error": error}


def refusal(failure: Failure, status: int) -> web.Response:
    return json_reply(error_body(failure, status), status)
