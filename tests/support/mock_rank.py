"""A stand-in for the engine core and the model, in which each cell of KV and each state knows its exact prefix."""

import itertools

from rollout.protocol.outputs import Completion, SampleDelta
from rollout.protocol.policies import LIVE
from rollout.protocol.sampling_params import SamplingParams
from rollout.protocol.step import NO_STATE, StepOutput
from rollout.protocol.worker import Request
from rollout.scheduler.config import SchedulerConfig
from rollout.scheduler.scheduler import Scheduler
from rollout.scheduler.self_drafts import AcceptanceRate
from rollout.scheduler.speculation import Proposal
from rollout.scheduler.step_cost import StepCost

PAGE = 4
STOP = 0
NEVER = 2**31
DRAFT = "draft"  # the version of what a draft step has computed, which only draft steps may read


def next_token(prefix, seed):
    return hash((prefix, seed)) % 13


class Clairvoyant:
    """A drafter that is mostly right, or that has the model draft for itself."""

    def __init__(self, rng, max_rows):
        self.rng = rng
        self.max_rows = max_rows
        self.cost = StepCost(256, 0.01)
        self.acceptance = AcceptanceRate()

    def note_tokens(self, sequences, finished):
        pass

    def may_self_draft(self, positions):
        return True

    def propose(self, sequences, row_tokens, size, contexts, option):
        choice = self.rng.random()
        if choice >= 0.7 and option:
            return Proposal([], self.rng.randint(1, min(option.max_depth, self.max_rows - 1)))
        if choice >= 0.5:
            return Proposal([])
        drafts = []
        spare_rows = self.max_rows - len(sequences)
        for sequence, row_token in zip(sequences, row_tokens, strict=True):
            tokens = list(sequence.tokens)
            length = len(tokens) + 1 if row_token < 0 else len(tokens)
            while len(tokens) < min(sequence.stop_length - 1, length + min(spare_rows, 6)):
                mistake = 1 if self.rng.random() < 0.2 else 0
                tokens.append(next_token(tuple(tokens), sequence.seed) + mistake)
            drafts.append(tokens[length:])
            spare_rows -= len(drafts[-1])
        return Proposal(drafts)


class Simulation:
    """Plays the engine core and the model. Beyond `restart_length`, the model's KV depends on `max_length`."""

    vocab_size = 0  # which only constraints need

    def __init__(self, pages=64, max_running=8, step_tokens=16, drafter=None, restart_length=NEVER, **limits):
        limits.setdefault("max_model_len", min(40, (pages - 1) * PAGE))
        limits |= {"max_running": max_running, "step_tokens": step_tokens, "restart_length": restart_length}
        self.limits = SchedulerConfig(PAGE, pages, cache_salt=self.cache_salt, **limits)
        self.scheduler = Scheduler(self.limits, drafter, self.vocab_size)
        self.cells = {}  # by page and offset: the group, prefix, version and salt that its KV was computed from
        self.states = {}  # by number: the prefix, versions and salt that it was computed from
        self.usable = {*range(pages + self.limits.index_pages)}
        self.usable_states = range(self.limits.states)
        self.tables = {}  # by (table, index): a page
        self.seeds = {}  # by slot; a sample's seed is its id
        self.salts = {}  # by slot
        self.version = 0
        self.may_be_stale = set()  # samples that kept their KV through a sync
        self.requests = {}
        self.results = {}
        self.scored = {}  # by sample id: the position of the first scored token, and all the tokens
        self.prompt_scores = {}  # by sample id: the score that must have ended before its first token
        self.num_draft_steps = 0
        self.step_version = 0  # of what the last step computed
        self.drawn = []  # by the last step
        self.unread = []  # the outputs of pending steps

    def cache_salt(self, length, max_length):
        return max_length if length > self.limits.restart_length else None

    def salt_of(self, new_sequence):
        """Returns all that a sequence's KV depends on beside its tokens and the version."""
        return self.cache_salt(new_sequence.length, new_sequence.max_length)

    def submit(self, prompt, **params):
        params = SamplingParams(**params)
        first = len(self.requests)
        score_from = max(1, params.prompt_logprobs_start)
        if params.prompt_logprobs and score_from < len(prompt):  # as the frontend does
            self.score(prompt, [], score_from, policy=params.policy)
            self.prompt_scores[first + 1] = first
            first += 1
        ids = range(first, first + params.n)
        stop_ids = set() if params.ignore_eos else {STOP}
        self.scheduler.add([Request(first, prompt, params, list(ids), [[]] * params.n, stop_ids, first % 2)])
        self.requests |= dict.fromkeys(ids, (prompt, params))
        self.results |= {i: Completion() for i in ids}
        return first

    def score(self, prompt, tokens, score_from=None, **params):
        sample_id = len(self.requests)
        score_from = score_from or len(prompt)
        params = SamplingParams(**params)
        self.scheduler.add([Request(sample_id, prompt, params, [sample_id], [tokens], {STOP}, False, score_from)])
        self.requests[sample_id] = (prompt, params)
        self.results[sample_id] = Completion()
        self.scored[sample_id] = (score_from, prompt + tokens)
        return sample_id

    def collect(self, deltas):
        for delta in deltas:
            assert self.results[delta.index].finish_reason is None
            self.results[delta.index].add(delta)

    def sync(self, keep):
        self.finish_steps(0)
        self.version += 1
        if keep:
            self.scheduler.note_commit(None, LIVE, self.version, keeps_kv=True)
        else:
            self.scheduler.drop_kv()
            self.cells.clear()  # as a sleep does
            self.states.clear()
        self.may_be_stale = set(self.scheduler.lengths_of_running(only_with_output=False))

    def use_pages(self, usable):
        self.finish_steps(0)
        self.run(self.scheduler.use_pages(usable))
        self.unread.pop()
        limits = self.limits
        self.usable = {*usable, *range(limits.pages, limits.pages + limits.index_pages)}
        self.usable_states = range(limits.staging_states if usable.start else 0, limits.states_at(usable.stop))
        self.cells = {page: stored for page, stored in self.cells.items() if page in self.usable}
        self.states = {state: stored for state, stored in self.states.items() if state in self.usable_states}

    def step(self):
        step = self.scheduler.plan()
        assert step or self.unread
        if step:
            self.run(step)
        self.finish_steps(1 if step else 0)
        return step

    def finish_steps(self, leaving):
        while len(self.unread) > leaving:
            _, outputs = self.scheduler.accept(self.unread.pop(0), self.version, 0.01)
            for index, token, logprob in zip(outputs.sample_ids, outputs.token_ids, outputs.logprobs, strict=True):
                fields = {"token_ids": [token], "logprobs": [logprob], "weight_versions": [outputs.version]}
                self.collect([SampleDelta(index=index, **fields)])
            self.collect(outputs.deltas)
            for sample_id, score_id in self.prompt_scores.items():
                assert self.results[score_id].finish_reason or not self.results[sample_id].token_ids

    def run(self, step):
        assert len(step.tokens) <= self.limits.step_tokens and len(step.forced) <= self.limits.max_running
        self.step_version = DRAFT if step.is_draft else self.version
        self.num_draft_steps += step.is_draft
        for new in step.new_sequences:
            self.seeds[new.slot] = new.seed
            self.salts[new.slot] = self.salt_of(new)
        self.tables |= {(table, index): page for table, index, page in step.new_pages.tolist()}
        assert self.limits.states or not step.early_page_copies
        self.copy(self.cells, step.early_page_copies)
        known = [token if token >= 0 else self.drawn[-1 - token] for token in step.tokens.tolist()]
        rows = list(zip(step.slots.tolist(), step.positions.tolist(), known, strict=True))
        prefixes = self.store_kv(rows)
        self.attend(rows, prefixes)
        if self.limits.states:
            self.recur(step, rows, prefixes)
        self.copy(self.cells, step.page_copies)
        assert not (step.state_copies and rows)
        self.copy(self.states, step.state_copies)
        self.spoil_empty_memory()
        outputs = list(zip(step.output_sources.tolist(), step.forced.tolist(), strict=True))
        tokens = [f if f >= 0 else next_token(prefixes[row], self.seeds[step.slots[row]]) for row, f in outputs]
        if step.is_draft:
            assert not (step.new_sequences or step.page_copies or step.early_page_copies or step.awaits_masks)
            tokens = [
                [token + 1, -1][row % 2] if hash(prefixes[row]) % 5 == 0 else token for row, token in enumerate(tokens)
            ]
        logprobs = [-float(len(prefixes[row]) + 1000 * self.version) for row, _ in outputs]
        self.drawn = tokens
        self.unread.append(StepOutput(tokens, logprobs))

    def page(self, group, slot, position):
        return self.tables[group * self.limits.max_running + slot, position // PAGE]

    def store_kv(self, rows):
        """Writes every row in every cache group, and returns the rows' prefixes."""
        prefixes = []
        written = set()
        for slot, position, token in rows:
            before = self.cells[self.page(0, slot, position - 1)][(position - 1) % PAGE][1] if position else ()
            prefixes.append((*before, token))
            for group in range(self.limits.num_groups):
                page = self.page(group, slot, position)
                assert page in self.usable and (page, position % PAGE) not in written
                assert (page >= self.limits.pages) == (group == 0 and self.limits.index_pages > 0)
                written.add((page, position % PAGE))
                stored = (group, prefixes[-1], self.step_version, self.salts[slot])
                self.cells[page] = self.cells.get(page, {}) | {position % PAGE: stored}
        return prefixes

    def attend(self, rows, prefixes):
        """Checks all that the rows can see, after every row has been written."""
        for run in self.runs(rows):
            slot, start, _ = rows[run[0]]
            prefix = prefixes[run[-1]]
            assert len(prefix) <= self.limits.restart_length or self.salts[slot] is not None
            for group, window in enumerate((NEVER, *self.limits.windows)):
                for earlier in range(max(0, start + 1 - window), len(prefix)):
                    page = self.page(group, slot, earlier)
                    assert page >= self.limits.pages or self.scheduler._cache.kv._pool._ref_counts[page]
                    owner, stored, version, salt = self.cells[page][earlier % PAGE]
                    assert (owner, stored, salt) == (group, prefix[: earlier + 1], self.salts[slot])
                    self.check_versions({version}, slot)

    def recur(self, step, rows, prefixes):
        """Checks the step's states against `StepPlan`'s rules and against each run's tokens, and stores them."""
        sources, targets = step.state_sources.tolist(), step.state_targets.tolist()
        assert len(sources) == len(targets) == len(rows)
        writers = {target: row for row, target in enumerate(targets) if target != NO_STATE}
        assert len(writers) == len(targets) - targets.count(NO_STATE)
        for run in self.runs(rows):
            slot, start, _ = rows[run[0]]
            (source,) = {sources[row] for row in run}
            assert writers.get(source, run[0]) in run and (source == NO_STATE) == (start == 0)
            prefix, versions, salt = self.states[source] if start else ((), set(), self.salts[slot])
            assert (prefix, salt) == (prefixes[run[0]][:-1], self.salts[slot])
            self.check_versions(versions, slot)
            storing = [row for row in run if targets[row] != NO_STATE]
            assert storing[-1] == run[-1] and (self.limits.saves_within_runs or len(storing) == 1)
            for row in storing:
                assert targets[row] in self.usable_states
                self.states[targets[row]] = (prefixes[row], versions | {self.step_version}, salt)

    def check_versions(self, versions, slot):
        assert DRAFT not in versions or self.step_version == DRAFT
        assert versions <= {self.version, DRAFT} or self.seeds[slot] in self.may_be_stale

    def runs(self, rows):
        runs = [list(run) for _, run in itertools.groupby(range(len(rows)), key=lambda row: rows[row][0])]
        assert len(runs) == len({slot for slot, _, _ in rows})
        return runs

    def copy(self, memory, copies):
        assert not {source for source, _ in copies} & {target for _, target in copies}
        for source, target in copies:
            memory[target] = memory.get(source, {})

    def spoil_empty_memory(self):
        """Makes a read of what the scheduler has let go of fail at once, and not only if it is overwritten first."""
        for page in self.scheduler._cache.kv._pool._empty:
            self.cells.pop(page, None)
        if self.limits.states:
            for state in self.scheduler._cache.states._pool._empty:
                self.states.pop(state, None)

    def drain(self):
        for _ in range(10_000):
            if not self.scheduler.has_work:
                break
            self.step()
        assert not self.scheduler.has_work
        self.finish_steps(0)
        assert self.scheduler.kv_tokens_used == self.scheduler.kv_tokens_unshared == 0
        assert not any(self.scheduler._cache.kv._prefix_pool._ref_counts)
        assert not self.limits.states or not any(self.scheduler._cache.states._pool._ref_counts)
        for sample_id, result in self.results.items():
            if sample_id in self.scored:
                self.check_score(result, *self.scored[sample_id])
                continue
            prompt, params = self.requests[sample_id]
            for index, token in enumerate(result.token_ids):
                assert token == next_token((*prompt, *result.token_ids[:index]), sample_id)
            assert len(result.weight_versions) == len(result.token_ids)
            versions = enumerate(result.weight_versions, len(prompt))
            assert result.logprobs == [-(length + 1000 * version) for length, version in versions]
            room = min(params.max_tokens, self.limits.max_model_len - len(prompt))
            ends = {"stop": result.token_ids[-1:] == [STOP], "length": len(result.token_ids) == room, "abort": True}
            assert ends[result.finish_reason]

    def check_score(self, result, score_from, tokens):
        if result.finish_reason == "abort":
            assert not result.token_ids and not result.logprobs
            return
        (version,) = set(result.weight_versions)
        assert result.finish_reason == "length" and result.token_ids == tokens[score_from:]
        assert result.logprobs == [-(length + 1000 * version) for length in range(score_from, len(tokens))]
