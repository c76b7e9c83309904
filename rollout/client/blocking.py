"""The methods of `Engine` and `RolloutClient`."""

import contextlib
import itertools
import os
import queue
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

from rollout.client.arguments import Params, Prompts, Sequences, command, folder_path, generate_command, score_command
from rollout.client.collector import SampleCollector, deltas_of
from rollout.client.session import Event, Session
from rollout.protocol import commands, sync_commands
from rollout.protocol.commands import Command, Progress, ReplyT, Started
from rollout.protocol.errors import InvalidState
from rollout.protocol.outputs import Sample, SampleDelta, Status, SyncReport
from rollout.protocol.scoring import Score, scores_of
from rollout.protocol.sync_commands import InFlight

if TYPE_CHECKING:
    from rollout.sync.sender.inputs import Weights
    from rollout.sync.sender.transaction import Sync

_QUIET_SECONDS = 0.1
_REMEDIES = {  # by a field of `Status`: the value that stops generation, and what to say
    "paused": (True, "is paused, so this call could never return: call resume()"),
    "asleep": (True, "is asleep, so this call could never return: call wake()"),
    "halted_for_sync": (True, "is halted for a sync, so this call could never return: end the sync"),
    "has_weights": (False, "has no weights, so this call could never return: send a complete sync"),
}


class BlockingApi:
    """Blocking methods on a session. They are safe to call from several threads.

    It notes which thread has stopped generation, to raise where that thread would otherwise wait for itself.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._stopped_by: dict[str, threading.Thread] = {}  # by the field of `Status` that shows it
        session.close_with(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Stops an engine that this object has started, or disconnects from a server."""
        self._session.close()

    def generate(
        self,
        prompts: Prompts,
        params: Params = None,
        request_ids: Sequence[str] | None = None,
        *,
        quota: int | None = None,
    ) -> list[Sample]:
        """Returns `params.n` samples of each prompt, prompt-major. `params` and `request_ids` may list one a prompt.

        Once `quota` groups are finished the rest are aborted. Such a group, given as a prompt, goes on.
        """
        call = generate_command(prompts, params, request_ids, stream="samples", refuse_if_asleep=True)
        return self._samples(call, quota)

    def generate_as_completed(
        self,
        prompts: Prompts,
        params: Params = None,
        request_ids: Sequence[str] | None = None,
        *,
        quota: int | None = None,
    ) -> Iterator[list[Sample]]:
        """Yields each prompt's samples, as soon as all of them are finished. Leaving the loop aborts the rest."""
        call = generate_command(prompts, params, request_ids, stream="samples", refuse_if_asleep=True)
        collector = SampleCollector()
        return (group for event in self._events(call, quota) for group in collector.add(event))

    def stream(
        self, prompts: Prompts, params: Params = None, request_ids: Sequence[str] | None = None
    ) -> Iterator[SampleDelta]:
        """Yields tokens as they are drawn. Leaving the loop aborts the rest."""
        call = generate_command(prompts, params, request_ids, stream="tokens", refuse_if_asleep=True)
        return (delta for event in self._events(call) for delta in deltas_of(event))

    def score(
        self, sequences: Sequences, params: Params = None, request_ids: Sequence[str] | None = None
    ) -> list[Score]:
        """Returns what sampling with `params` would have reported for each sequence's `token_ids`.

        A sequence is a `Sample`, an `Episode` or a pair (prompt_ids, token_ids). One weight version gives all of its
        score, whatever syncs come meanwhile.
        """
        return scores_of(self._samples(score_command(sequences, params, request_ids, refuse_if_asleep=True)))

    def update_weights(
        self,
        weights: "Weights",
        *,
        version: int | None = None,
        in_flight: InFlight = "recompute",
        transport: str = "auto",
        group: Any = None,
        policy: str | None = None,
    ) -> SyncReport:
        """Replaces all weights with those of a model, a mapping or (name, tensor) pairs.

        `in_flight` says what running samples do: "recompute" their KV, "keep" it, "wait" to finish first, or "abort".
        Every rank that holds a sharded or DDP model calls this, as does every rank of a given process `group`.
        With `policy`, the weights become that named policy's, and the live ones stay.
        """
        return self._session.sync(transport, group, version=version, in_flight=in_flight, policy=policy).update(weights)

    def update_weights_from_tensor(
        self,
        weights: "Weights",
        *,
        version: int | None = None,
        in_flight: InFlight = "recompute",
        transport: str = "auto",
        group: Any = None,
    ) -> SyncReport:
        """Replaces just these tensors, as a version of their own."""
        return self._session.sync(transport, group, version=version, in_flight=in_flight, partial=True).update(weights)

    def update_weights_from_disk(
        self,
        folder: str | os.PathLike[str],
        *,
        version: int | None = None,
        in_flight: InFlight = "recompute",
        policy: str | None = None,
    ) -> SyncReport:
        """Replaces the live or a named policy's weights with a model or a PEFT adapter on the engine's host."""
        path = folder_path(folder)
        fields = {"folder": path, "version": version, "in_flight": in_flight, "policy": policy}
        report = self._call(sync_commands.LoadFromDisk, **fields)
        assert report  # only a load that does not commit has none
        return report

    def snapshot(self, policy: str, *, in_flight: InFlight = "recompute") -> SyncReport:
        """Freezes the weights now served, with their version, as a named policy. It replaces one of that name."""
        report = self._call(sync_commands.Snapshot, policy=policy, in_flight=in_flight)
        assert report
        return report

    def drop_policy(self, policy: str) -> None:
        """Frees a named policy. Its unfinished samples end with an error."""
        self._call(sync_commands.DropPolicy, policy=policy)

    @contextlib.contextmanager
    def sync(
        self,
        version: int | None = None,
        *,
        in_flight: InFlight = "recompute",
        transport: str = "auto",
        group: Any = None,
        partial: bool = False,
        policy: str | None = None,
    ) -> Iterator["Sync"]:
        """Begins a sync to `put` tensors into. It commits when the block ends, and an exception aborts it."""
        begin = {"version": version, "in_flight": in_flight, "partial": partial, "policy": policy}
        with self._session.sync(transport, group, **begin) as sync:
            self._stopped_by["halted_for_sync"] = threading.current_thread()
            try:
                yield sync
            finally:
                self._stopped_by.pop("halted_for_sync", None)

    def pause(self) -> None:
        """Stops after the current step. Samples keep their KV, and new ones queue."""
        self._call(commands.Pause)
        self._stopped_by["paused"] = threading.current_thread()

    def resume(self) -> None:
        """Ends a pause."""
        self._stopped_by.pop("paused", None)
        self._call(commands.Resume)

    def sleep(self, discard_weights: bool = False) -> None:
        """Gives memory back. Unfinished samples go on after `wake`. Discarded weights must be synced again."""
        self._call(commands.Sleep, discard_weights=discard_weights)
        self._stopped_by["asleep"] = threading.current_thread()
        if discard_weights:
            self._stopped_by["has_weights"] = threading.current_thread()

    def wake(self, weights_only: bool = False) -> None:
        """Takes memory back. With `weights_only` the engine stays asleep, without KV, until it is woken again."""
        self._call(commands.Wake, weights_only=weights_only)
        if not weights_only:
            self._stopped_by.pop("asleep", None)

    def abort(self, request_ids: Sequence[str] | None = None) -> None:
        """Finishes these requests, or all, with the tokens that they have."""
        self._call(commands.Abort, request_ids=request_ids)

    def flush_cache(self) -> None:
        """Empties the prefix cache. A sync does this by itself."""
        self._call(commands.FlushCache)

    def status(self) -> Status:
        """Returns the engine's state and counters."""
        return self._call(commands.GetStatus)

    def _call(self, kind: type[Command[ReplyT]], **fields: Any) -> ReplyT:
        future = self._session.submit(command(kind, **fields))
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    def _samples(self, call: commands.Generate, quota: int | None = None) -> list[Sample]:
        collector = SampleCollector()
        for event in self._events(call, quota):
            collector.add(event)
        return collector.samples

    def _events(self, call: commands.Generate, quota: int | None = None) -> Iterator[Started | Progress]:
        """Returns once the engine has the call, whether or not the events are ever read."""
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        running = self._session.generate(call, quota, events.put)

        def read() -> Iterator[Started | Progress]:
            try:
                while (event := self._next(events)) is not None:
                    if isinstance(event, BaseException):
                        raise event
                    yield event
            finally:
                running.cancel()

        reader = read()
        return itertools.chain([next(reader)], reader)

    def _next(self, events: queue.SimpleQueue[Event]) -> Event:
        """Waits for the next event, but raises if the thread that would have to restart generation is this one."""
        this_thread = threading.current_thread()
        states = [state for state, thread in self._stopped_by.copy().items() if thread is this_thread]
        if states:
            with contextlib.suppress(queue.Empty):
                return events.get(timeout=_QUIET_SECONDS)
            status = self.status()
            for state in states:
                stopping, remedy = _REMEDIES[state]
                if getattr(status, state) == stopping and events.empty():
                    raise InvalidState(f"The engine {remedy}")
        return events.get()
