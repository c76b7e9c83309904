"""`rollout doctor`."""

from typing import Any

from rollout.protocol.errors import RolloutError


def run_doctor(model: str | None, **options: Any) -> None:
    raise RolloutError("doctor has only its flags so far")
