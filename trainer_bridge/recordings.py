"""A recording as its trainer sees it: an address for an agent, and the episodes that the agent has played."""

import asyncio
import contextlib
import json
import logging
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future

from msgspec.structs import replace

from rollout.client.session import Session
from rollout.protocol.errors import RolloutError
from rollout.protocol.outputs import Completion
from rollout.protocol.recordings import (
    CloseRecording,
    OpenedRecording,
    OpenRecording,
    ReadRecording,
    Recorded,
    RecordedTurn,
    RenewRecording,
)
from trainer_bridge.episodes import Episode

log = logging.getLogger("rollout")

_RENEWALS_PER_EXPIRY = 4


def episodes_of(turns: list[RecordedTurn]) -> list[Episode]:
    """Returns an episode for each turn that no other continues, in the order in which those ended.

    A turn that several episodes share is in the loss mask of only the last of them.
    """
    continued = {turn.parent for turn in turns}
    trained: set[int] = set()
    episodes = []
    for last in reversed(range(len(turns))):
        if last in continued:
            continue
        line = [last]
        while (parent := turns[line[-1]].parent) is not None:
            line.append(parent)
        line.reverse()
        episodes.append(_episode([turns[index] for index in line], num_shared=len(trained.intersection(line))))
        trained.update(line)
    return episodes[::-1]


def _episode(turns: list[RecordedTurn], num_shared: int) -> Episode:
    """Joins a line of turns. The first `num_shared` are only context, since another episode trains on them."""
    messages = [message for turn in turns for message in json.loads(turn.new_messages)]
    episode = Episode.from_ids(list(turns[0].new_prompt_ids), messages)
    routes = Completion()
    length = 0  # of the shared turns
    for number, turn in enumerate(turns):
        episode.append(turn.new_prompt_ids if number else [], turn)
        routes.add_routes(turn.routed_experts)
        if number < num_shared:
            length = len(episode.token_ids)
    episode.routed_experts = routes.routed_experts
    episode.loss_mask[:length] = [False] * length
    episode.logprobs[:length] = [0.0] * length
    episode.weight_versions[:length] = [-1] * length
    return episode


class _Recording:
    """Owns the renewal of an open recording, which keeps it from expiring while its trainer lives."""

    def __init__(self, session: Session, url: object, command: OpenRecording, opened: OpenedRecording) -> None:
        self.base_url = f"{opened.server_url or url}{opened.path}"
        self.api_key = opened.api_key
        self.params = command.params
        self.failures: dict[str, int] = {}  # as of the last `episodes()`: why requests left no turn, and how many
        self._session = session
        self._id = opened.recording_id
        renewal = RenewRecording(recording_id=self._id)
        self._renewing = session.repeat(renewal, command.expires_after / _RENEWALS_PER_EXPIRY)

    def _read(self) -> Future[Recorded]:
        return self._session.submit(ReadRecording(recording_id=self._id))

    def _episodes(self, recorded: Recorded) -> list[Episode]:
        if recorded.failures and recorded.failures != self.failures:
            log.warning("Some of an agent's requests are in no episode. By cause: %r", recorded.failures)
        self.failures = recorded.failures
        return episodes_of(recorded.turns)

    def _close(self) -> Future[None]:
        self._renewing.cancel()
        return self._session.submit(CloseRecording(recording_id=self._id))


class Recording(_Recording):
    """Has the `base_url` and `api_key` for an agent, and the `params` with which all its turns are drawn."""

    def episodes(self) -> list[Episode]:
        """Returns all that has been recorded so far. Each drawn token is in the loss mask of one episode."""
        return self._episodes(self._read().result())


class AsyncRecording(_Recording):
    """A `Recording` of an `AsyncRolloutClient`."""

    async def episodes(self) -> list[Episode]:
        return self._episodes(await asyncio.wrap_future(self._read()))


def _open(session: Session, command: OpenRecording) -> Future[OpenedRecording]:
    return session.submit(replace(command, least_epoch=session.least_epoch()))


@contextlib.contextmanager
def record(session: Session, url: object, command: OpenRecording) -> Iterator[Recording]:
    """Keeps a recording open for as long as the block lasts. `url` is the client's."""
    recording = Recording(session, url, command, _open(session, command).result())
    try:
        yield recording
    finally:
        with contextlib.suppress(RolloutError):  # it is gone already, or will expire
            recording._close().result()


@contextlib.asynccontextmanager
async def record_async(session: Session, url: object, command: OpenRecording) -> AsyncIterator[AsyncRecording]:
    recording = AsyncRecording(session, url, command, await asyncio.wrap_future(_open(session, command)))
    try:
        yield recording
    finally:
        with contextlib.suppress(RolloutError):
            await asyncio.wrap_future(recording._close())
