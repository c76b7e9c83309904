"""A reply as a row of blocks, which is how the Responses API and Anthropic's Messages API both show it.

A block is a run of reasoning, a run of text, or one tool call.
"""

import itertools
from collections.abc import AsyncIterator, Iterable
from typing import Literal, NamedTuple

from rollout.frontend.response_parser import Event, ToolCall
from rollout.protocol.errors import InvalidState, RolloutError
from rollout.protocol.outputs import Completion
from rollout.server.compat.chat import Chat


class BlockStep(NamedTuple):
    """A step of a stream. `part` is the block's first part at "start", its next at "delta", and all of it at "stop"."""

    kind: Literal["start", "delta", "stop"]
    block_index: int
    part: Event


def require_whole(sample: Completion) -> None:
    """Raises if a sample was aborted or has failed. Clients then send their request again."""
    if sample.finish_reason == "abort":
        raise InvalidState("The reply was aborted before it ended")
    if sample.finish_reason == "error":
        raise RolloutError(sample.error)


def blocks_of(events: Iterable[Event]) -> list[Event]:
    """Joins each run of reasoning, and each run of text."""
    blocks: list[Event] = []
    for kind, run in itertools.groupby(events, type):
        if kind is ToolCall:
            blocks += run
        else:
            blocks.append(kind("".join(event.text for event in run)))  # type: ignore[union-attr]
    return blocks


async def whole_blocks(chat: Chat) -> list[Event]:
    """Waits for a chat's only reply, and returns its blocks."""
    await chat.finish()
    (reply,) = chat.replies
    require_whole(reply.sample)
    return blocks_of(reply.events)


async def block_steps(chat: Chat) -> AsyncIterator[list[BlockStep]]:
    """Yields the steps of a chat's only reply, as they come."""
    parts: list[Event] = []  # of the open block
    index = 0
    async for updates in chat.updates():
        steps = []
        for event in (event for update in updates for event in update.events):
            if parts and (isinstance(event, ToolCall) or type(event) is not type(parts[0])):
                steps.append(BlockStep("stop", index, *blocks_of(parts)))
                parts = []
                index += 1
            if not parts:
                steps.append(BlockStep("start", index, event))
            parts.append(event)
            steps.append(BlockStep("delta", index, event))
        yield steps
    require_whole(chat.replies[0].sample)
    if parts:
        yield [BlockStep("stop", index, *blocks_of(parts))]
