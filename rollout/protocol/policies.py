"""Named policies: the weights that an engine serves beside the live ones. Snapshots and adapters are both such."""

from collections.abc import Iterable
from typing import Annotated

import msgspec

from rollout.protocol.errors import InvalidRequest, some_of

MAX_POLICIES = 255  # named ones
MAX_NAME_LENGTH = 256

LIVE = 0  # the live policy's number. Workers know a named one by a number from 1 to MAX_POLICIES
LIVE_BASE = ""  # in a `Bases`: the policy shares the live weights

PolicyName = Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_NAME_LENGTH)]
Bases = dict[int, str]  # by each named policy's number: the fingerprint of the base that it keeps, or LIVE_BASE


class PolicyStatus(msgspec.Struct, kw_only=True):
    """One named policy."""

    version: int
    epoch: int  # of the commit that made it what it is
    fingerprint: str  # of its base and its adapter. It equals the engine's if the live policy has the same values
    has_adapter: bool
    shares_base: bool  # with the live policy, so that only its adapter takes memory


def unknown_policy_error(name: str, known: Iterable[str]) -> InvalidRequest:
    names = some_of([repr(each) for each in known]) or "none"
    return InvalidRequest(
        f"policy {name!r} does not exist. The engine has {names}. Make it with snapshot() or update_weights(policy=...)"
    )
