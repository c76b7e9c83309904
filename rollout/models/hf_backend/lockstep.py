"""Runs several forward passes as coroutines, which meet wherever one call can do the work of them all."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from greenlet import getcurrent, greenlet

# Takes the argument of each pass that has come, and returns a result for each.
SharedCall = Callable[[list[Any]], Sequence[Any]]


class _Request(NamedTuple):
    order: int
    function: SharedCall
    argument: Any


class Lockstep:
    """Owns the coroutines of the passes that are running. All of them run on the thread that calls `run`.

    Between two meetings the passes run one after another, in the order in which they were given.
    """

    def __init__(self) -> None:
        self.members: tuple[int, ...] = ()  # the passes for which the running code works
        self._driver: Any = None

    @property
    def can_wait(self) -> bool:
        """Whether the running code is one of several passes, and not a shared call."""
        return self._driver is not None and getcurrent() is not self._driver

    def meet(self, order: int, function: SharedCall, argument: Any) -> Any:
        """Waits until no pass is at a place of lower `order`, and then shares a call with all that are at this one."""
        if not self.can_wait:
            return function([argument])[0]
        return self._driver.switch(_Request(order, function, argument))

    def run_in_turn(self, passes: Sequence[Callable[[], None]]) -> None:
        """Runs each pass to its end before the next starts, so that none meet."""
        for index, forward_pass in enumerate(passes):
            self.members = (index,)
            forward_pass()

    def run(self, passes: Sequence[Callable[[], None]]) -> None:
        """Runs the passes together. An error in one ends them all."""
        if len(passes) == 1:
            self.run_in_turn(passes)
            return
        coroutines = [greenlet(forward_pass) for forward_pass in passes]
        self._driver = getcurrent()
        try:
            self._drive(coroutines)
        finally:
            self._driver = None
            for coroutine in filter(None, coroutines):  # those that have started and not ended
                coroutine.throw()

    def _drive(self, coroutines: list[Any]) -> None:
        requests: dict[int, _Request] = {}

        def resume(index: int, *result: Any) -> None:
            self.members = (index,)
            request = coroutines[index].switch(*result)
            if not coroutines[index].dead:
                requests[index] = request

        for index in range(len(coroutines)):
            resume(index)
        while requests:
            order = min(request.order for request in requests.values())
            members = tuple(sorted(index for index, request in requests.items() if request.order == order))
            self.members = members
            function = requests[members[0]].function
            results = function([requests.pop(index).argument for index in members])
            for index, result in zip(members, results, strict=True):
                resume(index, result)
