"""How a sync gets its version and epoch, and how a caller keeps a restarted engine from serving older weights.

An engine's epoch is 0 at start and rises with every commit. Versions cannot do that job, since users may repeat them.
"""

import time
from typing import TypeVar

from msgspec.structs import replace

from rollout.protocol.errors import InvalidState
from rollout.protocol.sync_commands import LastSync, NewVersion, SyncBegin

MAX_EPOCH = 2**63 - 1  # and the highest version

C = TypeVar("C", bound=NewVersion)


def restarted_error() -> InvalidState:
    return InvalidState(
        "The engine has been restarted, and so may have older weights than this client has synced or sampled from. "
        "Send a complete sync or, to accept the weights that it started with, connect a new client"
    )


def with_epoch(command: C, engine_epoch: int) -> C:
    """Gives a sync its epoch. On an engine that has been restarted, versions go on from the caller's last sync.

    A partial sync is refused there, since it would be applied to other weights than its caller means.
    """
    known_epoch = engine_epoch
    last = command.last_sync
    if last and engine_epoch < last.epoch:
        if command.policy is not None:  # it would start from the wrong base
            raise restarted_error()
        _refuse_partial(command, last, engine_epoch)
        known_epoch = last.epoch
        if command.version is None:
            command = replace(command, version=min(last.version + 1, MAX_EPOCH))
    if command.epoch is not None:
        return command
    # The clock, so that a restarted engine's next epoch is also later than those that its other clients know.
    epoch = max(known_epoch + 1, time.time_ns() // 1000)
    return replace(command, epoch=min(epoch, MAX_EPOCH))


def _refuse_partial(command: NewVersion, last: LastSync, engine_epoch: int) -> None:
    if not isinstance(command, SyncBegin) or not command.partial:
        return
    has_same_base = command.is_adapter_alone and engine_epoch >= last.base_epoch
    if not has_same_base:
        raise restarted_error()
