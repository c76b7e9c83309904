"""The query parameters of the native routes. vLLM has routes of the same names, and its clients send these."""

from collections.abc import Mapping
from typing import Any

from rollout.protocol.commands import Abort, Command, FlushCache, Pause, Sleep
from rollout.protocol.errors import InvalidRequest

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_CHOICES: dict[type, dict[str, tuple[str, ...]]] = {
    Pause: {"mode": ("keep", "abort"), "clear_cache": tuple(_BOOLEANS)},
    Sleep: {"level": ("1", "2"), "mode": ("keep", "abort")},
}
# SGLang waits for an idle engine, which a flush here does not need.
_WITHOUT_EFFECT: dict[type, set[str]] = {FlushCache: {"timeout"}}


def check_query(kind: type[Any], query: Mapping[str, str]) -> None:
    """Refuses a parameter that would be ignored."""
    choices = _CHOICES.get(kind, {})
    for name, value in query.items():
        if name in _WITHOUT_EFFECT.get(kind, ()):
            continue
        if name not in choices:
            raise InvalidRequest(f"{kind.route} has no query parameter {name!r:.80}. Its fields go in the body")
        if value.lower() not in choices[name]:
            raise InvalidRequest(f"{name} must be one of {', '.join(choices[name])}, not {value!r:.80}")


def commands_for(command: Command, query: Mapping[str, str]) -> list[Command]:
    """Returns what a call asks for, in order, given its body and its checked query."""
    if level := query.get("level"):
        assert isinstance(command, Sleep)
        if command.discard_weights and level == "1":
            raise InvalidRequest("level=1 keeps the weights, but the body has discard_weights")
        command = Sleep(discard_weights=level == "2")
    commands = [command]
    if query.get("mode", "").lower() == "abort":
        commands.append(Abort())
    if _BOOLEANS[query.get("clear_cache", "false").lower()]:
        commands.append(FlushCache())
    return commands
