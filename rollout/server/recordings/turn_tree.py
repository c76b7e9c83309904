"""The turns of one recording, and the search for the one that a request continues.

An agent sends its whole conversation each time. A request continues a turn if its messages begin with that turn's
messages and reply, under the same tools and template variables. The turn's ids then stand for those messages.
"""

import hashlib
from array import array
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from rollout.frontend.chat_template import checked_message
from rollout.protocol.outputs import Completion, Sample
from rollout.protocol.recordings import RecordedTurn

Message = dict[str, Any]

_TURN_OVERHEAD_BYTES = 1024
_REASONING_BYTES = 128  # for a digest and its place in a dict


def _digest(value: Any, before: bytes = b"") -> bytes:
    return hashlib.blake2b(before + msgspec.json.encode(value, order="sorted"), digest_size=16).digest()


def _identity(message: Message) -> Any:
    """Returns what makes two messages the same. Agents pass a reply back with keys added, and often trimmed."""
    if message["role"] != "assistant":
        return message
    calls = message.get("tool_calls", ())
    called = [(call.get("id"), call["function"].get("name"), call["function"]["arguments"]) for call in calls]
    return [message["content"].strip(), called]


class Conversation:
    """Messages, with a key for each prefix of them. Reasoning is kept apart, since many agents leave it out."""

    def __init__(self, context: Any, messages: list[Message]) -> None:
        """`context` is whatever else the prompt depends on."""
        self.messages = [checked_message(message) for message in messages]
        self.keys = [_digest(context)]  # keys[n] stands for the first n messages
        for message in self.messages:
            self.keys.append(_digest(_identity(message), self.keys[-1]))
        self.reasonings = [_reasoning_digest(message) for message in messages]

    def pop(self) -> Message:
        """Removes the last message, and returns it."""
        self.keys.pop()
        self.reasonings.pop()
        return self.messages.pop()


def _reasoning_digest(message: Message) -> bytes | None:
    reasoning = str(message.get("reasoning_content") or "").strip()
    return _digest(reasoning) if reasoning else None


@dataclass(eq=False, slots=True)
class Turn:
    """A reply that has been drawn. It holds only what its parent does not, so a conversation is stored once."""

    index: int
    parent: "Turn | None"
    num_messages: int  # up to and including the reply
    new_ids: "array[int]"  # of its prompt and of its reply
    reasonings: list[bytes | None]  # of its new messages
    encoded: bytes  # its `RecordedTurn`, which as objects would take several times the memory
    num_continuations: int = 0

    @property
    def num_bytes(self) -> int:
        ids_bytes = self.new_ids.itemsize * len(self.new_ids)
        return _TURN_OVERHEAD_BYTES + len(self.encoded) + ids_bytes + _REASONING_BYTES * len(self.reasonings)

    def recorded(self) -> RecordedTurn:
        return msgspec.msgpack.decode(self.encoded, type=RecordedTurn)

    def all_ids(self) -> list[int]:
        """Returns the whole prompt, followed by the reply."""
        parts = []
        turn: Turn | None = self
        while turn:
            parts.append(turn.new_ids)
            turn = turn.parent
        return array("i", b"".join(reversed(parts))).tolist()

    def agrees_with(self, conversation: Conversation) -> bool:
        """Tells whether the conversation has no other reasoning in this turn's new messages. It may have less."""
        given = conversation.reasonings[self.num_messages - len(self.reasonings) : self.num_messages]
        return all(theirs in (None, ours) for theirs, ours in zip(given, self.reasonings, strict=True))


@dataclass(frozen=True)
class TurnPrompt:
    """What a turn is drawn from."""

    history: Conversation  # the messages before the reply
    parent: Turn | None
    ids: list[int]
    num_inherited: int = 0  # how many of `ids` are the parent's


class TurnTree:
    """Owns a recording's turns. It runs on the server's event loop."""

    def __init__(self) -> None:
        self.turns: list[Turn] = []
        self._by_key: dict[bytes, list[Turn]] = {}  # by the key of the turn's messages and reply

    def claim_parent(self, conversation: Conversation, max_messages: int) -> Turn | None:
        """Returns the turn that covers most of the conversation's first messages, and counts it as continued.

        Replies that read alike may have different ids. Among those, it is the latest that is continued least.
        """
        agreeing: set[Turn | None] = {None}
        deepest: list[Turn] = []
        for key in conversation.keys[: max_messages + 1]:
            candidates = self._by_key.get(key, ())
            found = [turn for turn in candidates if turn.parent in agreeing and turn.agrees_with(conversation)]
            agreeing.update(found)
            deepest = found or deepest
        if not deepest:
            return None
        parent = min(reversed(deepest), key=lambda turn: turn.num_continuations)
        parent.num_continuations += 1
        return parent

    def add(self, prompt: TurnPrompt, sample: Sample, reply: Message) -> Turn:
        """Adds a sample that was drawn from `prompt`, and the message as which the agent gets it."""
        history = prompt.history
        parent = prompt.parent
        first_new = parent.num_messages if parent else 0
        recorded = RecordedTurn(
            parent=parent.index if parent else None,
            new_prompt_ids=prompt.ids[prompt.num_inherited :],
            new_messages=msgspec.json.encode([*history.messages[first_new:], reply]).decode(),
            constraint=sample.constraint,
            **{name: getattr(sample, name) for name in Completion.__struct_fields__},
        )
        if parent and (routes := sample.routed_experts):
            start = (prompt.num_inherited - 1) * routes.position_bytes
            recorded.routed_experts = replace(routes, data=routes.data[start:])
        turn = Turn(
            index=len(self.turns),
            parent=parent,
            num_messages=len(history.messages) + 1,
            new_ids=array("i", recorded.new_prompt_ids + sample.token_ids),
            reasonings=[*history.reasonings[first_new:], _reasoning_digest(reply)],
            encoded=msgspec.msgpack.encode(recorded),
        )
        self.turns.append(turn)
        self._by_key.setdefault(_digest(_identity(reply), history.keys[-1]), []).append(turn)
        return turn
