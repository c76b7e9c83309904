"""Hands requests to replicas as they have room, and again elsewhere if their replica is lost."""

import asyncio
import contextlib
import itertools
from collections import Counter, OrderedDict
from collections.abc import AsyncGenerator, Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from rollout.protocol.commands import Generate, GetStatus, Progress, Started
from rollout.protocol.errors import EngineUnavailable, InvalidState, RolloutError
from rollout.protocol.outputs import Completion, SampleDelta
from rollout.protocol.request_tracker import OutputStream, RequestTracker
from rollout.protocol.requests import TokenizedRequest, from_started, scored_ids_of
from rollout.protocol.sampling_params import SamplingParams
from rollout.replicas.affinity import Affinity, prefix_hashes_of
from rollout.replicas.replica_set import Replica, ReplicaSet
from rollout.utils.length_predictor import LengthPredictor, prompt_hash_of

_MAX_ATTEMPTS = 3  # so that a request that kills its replica does not go on to kill them all
_FULL_CACHE_FRACTION = 0.9


@dataclass(eq=False)
class _Call:
    """One `generate` on the pool."""

    stream: OutputStream
    stream_mode: Literal["samples", "tokens"]
    outputs: list[Completion] = field(default_factory=list)  # its requests' own, by index in the call
    relay_tasks: set[asyncio.Task[None]] = field(default_factory=set)

    def deliver(self, delta: SampleDelta) -> None:
        """Passes a delta to the caller, and keeps it so that its sample can go on from there on another replica."""
        self.outputs[delta.index].add(delta)
        self.stream.put(delta)


@dataclass(eq=False)
class _RoutedRequest:
    """A request, and what the router knows of it."""

    call: _Call
    tokenized: TokenizedRequest
    indices: list[int]  # in the call, of each of `tokenized.samples`
    prompt_hash: int  # equal for equal prompts
    prefix_hash: int | None = None  # by which its next turn finds it; a very short prompt has none
    home: Replica | None = None  # where its previous turn ran
    num_attempts: int = 0  # that have ended with the loss of a replica
    is_aborted: bool = False

    @property
    def params(self) -> SamplingParams:
        return self.tokenized.params

    def drop_finished_samples(self) -> None:
        samples = dict(zip(self.indices, self.tokenized.samples, strict=True))
        self.indices = [index for index in self.indices if index in self.call.stream.unfinished]
        self.tokenized.samples = [samples[index] for index in self.indices]


class _Relay:
    """One generation on one replica, which runs some of the requests of one call."""

    def __init__(self, call: _Call, replica: Replica, requests: list[_RoutedRequest]) -> None:
        assert replica.channel and replica.status
        self.call = call
        self.replica = replica
        self.channel = replica.channel  # the replica gets another one if it is lost and returns
        self.requests = requests
        # The request of each sample that still counts towards the replica's load, by index in the call.
        self.unfinished = {index: request for request in requests for index in request.indices}
        # It is done once the replica has the requests, or never will.
        self.settled: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._call_indices = list(self.unfinished)  # by index in the replica's generation
        self._command = Generate(
            prompts=[request.tokenized.to_group() for request in requests],
            params=[request.params for request in requests],
            request_ids=[request.tokenized.request_id for request in requests],
            scored_ids=scored_ids_of([request.tokenized for request in requests]),
            stream=call.stream_mode,
            least_epoch=replica.status.epoch,  # in case it has been restarted since it said so
        )

    def settle(self) -> None:
        if not self.settled.done():
            self.settled.set_result(None)

    async def run(self, on_delta: Callable[[SampleDelta], None], after_event: Callable[[], None]) -> None:
        """Runs the generation to its end. Raises `EngineUnavailable` if its samples must go on elsewhere."""
        try:
            async with contextlib.aclosing(self.channel.generate(self._command)) as events:
                async for event in events:
                    self.settle()
                    if isinstance(event, Progress):
                        self._pass_on(event.deltas, on_delta)
                    after_event()
        except InvalidState as error:
            status = await self.channel.call(GetStatus())
            if status.epoch < self._command.least_epoch:
                raise EngineUnavailable("It has been restarted, and has older weights") from error
            raise

    def _pass_on(self, deltas: list[SampleDelta], on_delta: Callable[[SampleDelta], None]) -> None:
        """Rewrites each `delta.index` in place, from the index in the replica's generation to that in the call."""
        for delta in deltas:
            if delta.finish_reason == "abort" and delta.error:  # by a server that is stopping
                raise EngineUnavailable(delta.error)
            delta.index = self._call_indices[delta.index]
            on_delta(delta)


def _routing_hash(request: TokenizedRequest) -> int:
    """Returns a number that is equal for requests that should share a replica."""
    if request.scored_ids and len(request.prompt_ids) == 1:  # whole texts, which have only a BOS in common
        return prompt_hash_of(request.scored_ids, request.params.policy)
    return prompt_hash_of(request.prompt_ids, request.params.policy)


def _has_room(replica: Replica) -> bool:
    status = replica.status
    assert status
    lacks_pages = status.kv_tokens_used > _FULL_CACHE_FRACTION * status.kv_cache_tokens
    lacks_states = status.recurrent_states_used > _FULL_CACHE_FRACTION * status.recurrent_states
    if status.waiting and (lacks_pages or lacks_states):
        return replica.load < max(status.running, 1)  # its cache limits it before `max_running` does
    return replica.load < status.max_running


def _is_overloaded(replica: Replica, serving: list[Replica]) -> bool:
    """Returns whether a replica is so full, beside another, that a turn does better to compute its history there."""
    if _has_room(replica):
        return False
    return any(2 * other.load < replica.load for other in serving)


def _least_loaded(replicas: list[Replica]) -> Replica:
    return min(replicas, key=lambda replica: replica.load)


class Router:
    """Owns the pool's queue, and the replicas' loads. It runs on the pool's event loop.

    Requests with equal prompts go to the same replica, where they share its prefix cache, and so do the turns of an
    episode. The others wait here until a replica has room, so that none runs dry while another has a backlog.
    """

    def __init__(self, replica_set: ReplicaSet) -> None:
        self.tracker = RequestTracker()
        self._replica_set = replica_set
        self._length_predictor = LengthPredictor()
        self._affinity = Affinity()
        self._queue: OrderedDict[int, list[_RoutedRequest]] = OrderedDict()  # by prompt hash
        self._replica_of: dict[int, Replica] = {}  # by the hash of each prompt that is running
        self._num_running: Counter[int] = Counter()  # samples, by prompt hash
        self._relays: set[_Relay] = set()

    @property
    def num_waiting(self) -> int:
        """Counts the samples that no replica has been given yet."""
        return sum(len(request.indices) for requests in self._queue.values() for request in requests)

    async def generate(self, command: Generate, started: Started) -> AsyncGenerator[Started | Progress]:
        """Yields the events of a call that a replica has prepared as `started`. Closing it early aborts the rest."""
        call = _Call(OutputStream(self.tracker), command.stream or "samples")
        requests = []
        try:
            for tokenized in from_started(started, command):
                indices = list(call.stream.add(tokenized))
                call.outputs += [sample.output for sample in tokenized.samples]
                request = _RoutedRequest(call, tokenized, indices, _routing_hash(tokenized))
                self._find_home(request)
                requests.append(request)
            ordered = self._length_predictor.longest_first((request.prompt_hash, request) for request in requests)
            self._enqueue([request for _, request in ordered])
            yield started
            async for progress in call.stream:
                yield progress
        finally:
            self._close(call, requests)

    async def prepare_abort(self, request_ids: list[str] | None) -> None:
        """Hands these requests, or all, to replicas, which can then abort them. None of them is retried after this."""
        wanted = set(request_ids or ())
        placed = [relay.requests for relay in self._relays]
        for request in itertools.chain(*placed, *self._queue.values()):
            if request_ids is None or request.tokenized.request_id in wanted:
                request.is_aborted = True
        with_aborted = [
            prompt_hash
            for prompt_hash, requests in self._queue.items()
            if any(request.is_aborted for request in requests)
        ]
        await self._hand_over(with_aborted)

    async def hand_over_all(self) -> None:
        """Hands the whole queue to the replicas, whether or not they have room."""
        await self._hand_over(list(self._queue))

    def dispatch(self) -> None:
        """Hands queued requests to the replicas that have room."""
        self._place()

    def _find_home(self, request: _RoutedRequest) -> None:
        prefix_hashes = prefix_hashes_of(request.tokenized.prompt_ids)
        if prefix_hashes:
            request.prefix_hash = prefix_hashes[-1]
            if scored_ids := request.tokenized.scored_ids:  # it continues the sample that drew those, like a next turn
                prefix_hashes = prefix_hashes_of(request.tokenized.prompt_ids + scored_ids)
            request.home = self._affinity.claim(prefix_hashes, self._replica_set.serving)

    async def _hand_over(self, prompt_hashes: list[int]) -> None:
        """Returns when the replicas have their requests, so that what they are told next applies to them."""
        self._place(regardless_of_room=prompt_hashes)
        on_the_way = [relay.settled for relay in self._relays if not relay.settled.done()]
        if on_the_way:
            await asyncio.wait(on_the_way)

    def _enqueue(self, requests: list[_RoutedRequest], first: bool = False) -> None:
        """Queues requests, last or first. Those that are bound to a replica go there at once."""
        for request in reversed(requests) if first else requests:
            self._queue.setdefault(request.prompt_hash, []).append(request)
            if first:
                self._queue.move_to_end(request.prompt_hash, last=False)
        # A turn that waited here would lose its place to new episodes, and they would push its history out.
        self._place(if_bound=[request.prompt_hash for request in requests])

    def _bound_replica(self, prompt_hash: int, serving: list[Replica]) -> Replica | None:
        """Returns the replica that runs a queued prompt, or else its home, unless that is overloaded."""
        running_on = self._replica_of.get(prompt_hash)
        if running_on in serving:
            return running_on
        home = self._queue[prompt_hash][0].home
        if home and home in serving and not _is_overloaded(home, serving):
            return home
        return None

    def _place(self, regardless_of_room: Iterable[int] = (), if_bound: Iterable[int] = ()) -> None:
        """Starts the queued requests of these prompts, and then others for as long as any replica has room."""
        serving = self._replica_set.serving
        if not serving:
            self._fail_queue()
            return
        batches: dict[tuple[_Call, Replica], list[_RoutedRequest]] = {}
        for prompt_hash in regardless_of_room:
            if able := self._able_to_run(prompt_hash):
                self._assign(prompt_hash, self._bound_replica(prompt_hash, able) or _least_loaded(able), batches)
        for prompt_hash in if_bound:
            if (able := self._able_to_run(prompt_hash)) and (bound := self._bound_replica(prompt_hash, able)):
                self._assign(prompt_hash, bound, batches)
        while self._queue and (with_room := list(filter(_has_room, serving))):
            prompt_hash = next(iter(self._queue))
            if able := self._able_to_run(prompt_hash):
                # If those with room lack its policy, it queues at another, so as not to hold up what follows it.
                preferred = [replica for replica in with_room if replica in able] or able
                self._assign(prompt_hash, self._bound_replica(prompt_hash, able) or _least_loaded(preferred), batches)
        for (call, replica), requests in batches.items():
            self._start(_Relay(call, replica, requests))

    def _able_to_run(self, prompt_hash: int) -> list[Replica]:
        """Returns the replicas that have a queued prompt's policy. If there is none, its requests fail."""
        if prompt_hash not in self._queue:
            return []
        policy = self._queue[prompt_hash][0].params.policy
        able = self._replica_set.serving_policy(policy)
        if policy is not None and not able:
            for request in self._queue.pop(prompt_hash):
                request.call.stream.fail(self._replica_set.policies.why_none_has(policy))
        return able

    def _fail_queue(self) -> None:
        while self._queue:
            _, requests = self._queue.popitem()
            for request in requests:
                request.call.stream.fail(self._replica_set.why_none_serves())

    def _assign(
        self, prompt_hash: int, replica: Replica, batches: dict[tuple[_Call, Replica], list[_RoutedRequest]]
    ) -> None:
        """Moves a prompt's requests from the queue to `batches`."""
        self._replica_of[prompt_hash] = replica
        for request in self._queue.pop(prompt_hash):
            replica.load += len(request.indices)
            self._num_running[prompt_hash] += len(request.indices)
            batches.setdefault((request.call, replica), []).append(request)

    def _start(self, relay: _Relay) -> None:
        task = asyncio.create_task(relay.run(partial(self._on_delta, relay), self.dispatch))
        task.add_done_callback(partial(self._on_relay_ended, relay))
        relay.call.relay_tasks.add(task)
        self._relays.add(relay)

    def _on_delta(self, relay: _Relay, delta: SampleDelta) -> None:
        relay.call.deliver(delta)
        if delta.finish_reason in ("stop", "length"):
            request = relay.unfinished[delta.index]
            length = len(relay.call.outputs[delta.index].token_ids)
            self._length_predictor.note(request.prompt_hash, length)
            if request.prefix_hash is not None:
                self._affinity.note_finished(request.prefix_hash, relay.replica)
        if delta.finish_reason:
            self._release(relay, delta.index)

    def _release(self, relay: _Relay, index: int) -> None:
        """Takes a sample off its replica's load."""
        prompt_hash = relay.unfinished.pop(index).prompt_hash
        relay.replica.load -= 1
        self._num_running[prompt_hash] -= 1
        if not self._num_running[prompt_hash]:
            del self._num_running[prompt_hash]
            del self._replica_of[prompt_hash]

    def _on_relay_ended(self, relay: _Relay, task: asyncio.Task[None]) -> None:
        relay.settle()
        relay.call.relay_tasks.discard(task)
        self._relays.discard(relay)
        for index in list(relay.unfinished):
            self._release(relay, index)

        error = None if task.cancelled() else task.exception()
        if isinstance(error, EngineUnavailable):
            cause = relay.replica.lost(relay.channel, error)
            self._retry(relay, cause)
        elif isinstance(error, RolloutError):
            relay.call.stream.fail(error)
        elif error:
            relay.call.stream.fail(RolloutError(repr(error)))
        self.dispatch()

    def _retry(self, relay: _Relay, cause: EngineUnavailable) -> None:
        """Puts a lost replica's unfinished samples first in the queue, to go on from the tokens that they have."""
        call = relay.call
        for request in relay.requests:
            request.num_attempts += 1
            request.home = None
            if request.is_aborted:
                for index in reversed(request.indices):
                    if index in call.stream.unfinished:
                        call.deliver(SampleDelta(index=index, finish_reason="abort"))
            request.drop_finished_samples()
            if request.indices and request.num_attempts == _MAX_ATTEMPTS:
                call.stream.fail(EngineUnavailable(f"A request has lost {_MAX_ATTEMPTS} replicas in a row. {cause}"))
        if not call.stream.error:
            self._enqueue([request for request in relay.requests if request.indices], first=True)

    def _close(self, call: _Call, requests: list[_RoutedRequest]) -> None:
        """Ends a call: drops its queued requests, and closes its generations on the replicas, which aborts them."""
        for prompt_hash in {request.prompt_hash for request in requests} & self._queue.keys():
            others = [request for request in self._queue[prompt_hash] if request.call is not call]
            if others:
                self._queue[prompt_hash] = others
            else:
                del self._queue[prompt_hash]
        if call.stream.unfinished:
            for task in call.relay_tasks:
                task.cancel()
        call.stream.close()
