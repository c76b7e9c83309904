"""`rollout generate`."""

from typing import Any

from rollout.protocol.errors import RolloutError


def run_generate(flags: dict[str, Any]) -> None:
    raise RolloutError("generate has only its flags so far")
