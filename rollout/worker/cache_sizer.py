"""Keeps the scheduler within the KV pages that have memory and are not lent to a sync."""

from rollout.protocol.errors import InvalidState
from rollout.protocol.executor import BeginWrite, CopyBase, GrowCache, GrowIfAlone, LendPages, ShrinkCache, StageApart
from rollout.scheduler.scheduler import Scheduler
from rollout.worker.executor import Executor


class CacheSizer:
    """Owns the size of the KV cache as rank 0 sees it, and the loan of its first pages to the staged weights.

    It runs in the engine core's loop, while no step is pending. On CPU the size is fixed and nothing is lent.
    """

    def __init__(self, scheduler: Scheduler, executor: Executor, has_staging: bool) -> None:
        """`has_staging` says whether a sync can be staged at the size that the cache starts with."""
        self._scheduler = scheduler
        self._executor = executor
        self._limits = scheduler.limits
        self._has_staging = has_staging
        self._least_pages = self._limits.first_pages
        self._num_pages = self._least_pages
        self._num_lent_pages = 0
        self._can_grow = self._least_pages < self._limits.pages
        self._is_unused = True  # it has had no request, no trainer's sync and no sleep
        if self._can_grow:
            self._tell_scheduler()

    @property
    def num_tokens(self) -> int:
        """The size of the cache, with the pages that are lent, in tokens that every layer keeps."""
        return (self._num_pages // self._limits.pages_per_position - 1) * self._limits.page_tokens

    @property
    def num_states(self) -> int:
        """The number of recurrent states, with those that are lent."""
        return self._limits.states_at(self._num_pages)

    @property
    def can_stage(self) -> bool:
        return self._has_staging or self._limits.can_lend(self._num_pages)

    def note_use(self) -> None:
        """Grows the cache at the engine's first use, unless a trainer has put its model on the GPUs by then."""
        if self._is_unused and self._can_grow:
            self._executor.apply_between_steps(GrowIfAlone())
            self.note_resize()
        self._is_unused = False

    def note_resize(self) -> None:
        """Follows the ranks after a sleep or a wake. Asleep, the cache counts as the least that a wake brings back."""
        self._is_unused = False
        if self._can_grow:
            self._num_pages = max(self._least_pages, self._executor.num_kv_pages)
            self._tell_scheduler()

    def allocate(self, change: BeginWrite | CopyBase) -> None:
        """Makes a change that takes memory. If there is none, a cache that has grown makes way, and loses its KV."""
        try:
            self._executor.apply_between_steps(change)
            return
        except InvalidState:
            if self._num_pages == self._least_pages:
                raise
        self._scheduler.drop_kv()
        self._executor.apply_between_steps(ShrinkCache())
        try:
            self._executor.apply_between_steps(change)
        finally:
            self._executor.apply_between_steps(GrowCache())
            self.note_resize()

    def make_room(self, names: list[str] | None = None) -> None:
        """Finds memory for the open sync's tensors, by default all. It raises if a sleeping engine's GPU is full.

        It borrows pages unless the tensors are few and small. Samples are preempted only if the rest cannot hold them.
        """
        if not self._limits.staging_pages or names == []:
            return
        if names and self._stage_apart(names):
            return
        if not self.can_stage:
            raise InvalidState("The KV cache has shrunk for a named policy, and cannot stage this sync. Send it again")
        self._num_lent_pages = self._limits.staging_pages
        self._tell_scheduler()
        self._executor.apply_between_steps(LendPages())

    def take_back(self) -> None:
        """Ends the loan, if there is one. The ranks must have committed or aborted."""
        if self._num_lent_pages:
            self._num_lent_pages = 0
            self._tell_scheduler()

    def _stage_apart(self, names: list[str]) -> bool:
        try:
            self._executor.apply_between_steps(StageApart(names))
        except InvalidState:
            return False
        return True

    def _tell_scheduler(self) -> None:
        step = self._scheduler.use_pages(range(self._num_lent_pages, self._num_pages))
        if step.page_copies or step.state_copies:
            self._executor.launch(step)
            self._executor.collect()
