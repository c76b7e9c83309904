"""Recurrent states and sliding windows in the scheduler, against a mock rank that fails on any wrong read."""

import random

import pytest
from support.mock_rank import NEVER, PAGE, Clairvoyant, Simulation

from rollout.scheduler.config import LEAST_STATES, SchedulerConfig

MODELS = {
    "states": {"states": 32},
    "states only at the end of a run": {"states": 32, "saves_within_runs": False},
    "windows": {"windows": (6, 6, 9)},
    "only windows": {"windows": (5,), "index_pages": 100},
    "states and windows": {"states": 32, "windows": (7,)},
}
WITH_STATES = [name for name, limits in MODELS.items() if "states" in limits]
every_model = pytest.mark.parametrize("model", MODELS)


def roomy(model, **options):
    return Simulation(**{"pages": 400, "max_model_len": 100, "step_tokens": 64} | MODELS[model] | options)


def computed_by(run, prompt, **params):
    """Runs one request to its end. Returns the tokens that were computed for it, and its first sample's."""
    before = run.scheduler.counters.computed_tokens
    sample_id = run.submit(prompt, **{"max_tokens": 1, "ignore_eos": True} | params)
    run.drain()
    return run.scheduler.counters.computed_tokens - before, run.results[sample_id].token_ids


def tight_simulation(rng, model):
    """Returns a simulation whose memory is often the least that is allowed, and the pages that it may be cut to."""
    running = rng.randint(1, 8)
    limits = MODELS[model] | {"max_model_len": 40, "max_running": running}
    limits["step_tokens"] = running + rng.choice([0, 3, 30])
    if "windows" in limits:
        limits["windows"] = tuple(rng.choice([1, 3, 4, 5, 9, 50]) for _ in limits["windows"])
    if "index_pages" in limits:
        limits["index_pages"] = rng.choice([11, 20, 100])
    if "states" in limits:
        limits["staging_states"] = rng.choice([0, 2])
        limits["least_states"] = limits["staging_states"] + LEAST_STATES + rng.choice([0, 2, 30])
        limits["states"] = limits["least_states"] + rng.choice([0, 6])
    needed = SchedulerConfig(PAGE, 0, **limits).pages_for(40)
    limits["staging_pages"] = rng.choice([0, 9])
    limits["least_pages"] = limits["staging_pages"] + needed + rng.choice([0, 5, 60])
    pages = limits["least_pages"] + rng.choice([0, 12])
    return Simulation(pages, drafter=Clairvoyant(rng, running), restart_length=rng.choice([NEVER, NEVER, 14]), **limits)


def play(rng, model):
    run = tight_simulation(rng, model)
    limits = run.limits
    stem = [rng.randrange(3) for _ in range(25)]
    for _ in range(120):
        event = rng.random()
        if event < 0.2:
            prompt = stem[: rng.randint(1, 25)]
            if run.results and rng.random() < 0.5:  # a later turn, perhaps with the end of the earlier one cut off
                earlier = rng.choice(list(run.results)[-6:])
                prompt = [*run.requests[earlier][0], *run.results[earlier].token_ids]
                prompt = prompt[: max(1, len(prompt) - rng.choice([0, 0, 1, 3]))][:32]
            prompt += [rng.randrange(2)] * rng.randrange(4)
            options = {"prompt_logprobs": True, "prompt_logprobs_start": rng.randrange(25)} if event < 0.03 else {}
            options["stop"] = rng.choice([(), "."])
            run.submit(prompt, n=rng.choice([1, 1, 2, 4]), max_tokens=rng.choice([1, 3, 9, 25]), **options)
            for _ in range(rng.choice([0, 0, 0, 0, 0, 0, 1, 3])):
                tokens = [rng.randrange(3) for _ in range(rng.randint(1, limits.max_model_len - len(prompt)))]
                run.score(prompt, tokens, repetition_penalty=rng.choice([1, 1, 2]))
        elif event < 0.24:
            unfinished = [sample_id for sample_id, result in run.results.items() if not result.finish_reason]
            run.collect(run.scheduler.end(rng.sample(unfinished, min(2, len(unfinished))), "abort"))
        elif event < 0.26:
            run.sync(keep=event < 0.25)
        elif event < 0.29:
            run.use_pages(range(rng.choice([0, limits.staging_pages]), rng.randint(limits.first_pages, limits.pages)))
        elif run.scheduler.has_work:
            run.step()
    run.drain()
    return run


@every_model
def test_any_order_of_events_gives_every_sample_its_own_tokens(model):
    runs = [play(random.Random(f"{model} {seed}"), model) for seed in range(25)]
    counters = [run.scheduler.counters for run in runs]
    assert sum(each.preemptions for each in counters) > 5
    takes_drafts = MODELS[model].get("saves_within_runs", True)
    assert (sum(each.accepted_tokens for each in counters) > 50) == takes_drafts
    assert (sum(run.num_draft_steps for run in runs) > 20) == takes_drafts


@every_model
@pytest.mark.parametrize("length", [1, 4, 5, 6, 23, 70])
@pytest.mark.parametrize("separately", [False, True])
def test_a_group_computes_its_prompt_once(model, length, separately):
    run = roomy(model)
    for _ in range(8 if separately else 1):
        run.submit(list(range(length)), n=1 if separately else 8, max_tokens=4, ignore_eos=True)
    run.drain()
    assert run.scheduler.counters.computed_tokens == length - 1 + 8 * 4


@every_model
@pytest.mark.parametrize("length", [1, 4, 5, 6, 23, 70])
def test_scores_compute_a_shared_prompt_once_and_find_it_cached_afterwards(model, length):
    run = roomy(model)
    for _ in range(2):
        for sibling in range(8):
            run.score(list(range(length)), [sibling] * 5)
        run.drain()
        assert run.scheduler.counters.computed_tokens == length - 1 + len(run.results) * 5


@pytest.mark.parametrize("model", WITH_STATES)
def test_groups_start_in_one_step_and_are_computed_once_with_the_fewest_states(model):
    for states, num_started in [(32, 8), (LEAST_STATES, 2)]:
        run = roomy(model, states=states)
        for token in range(2):
            run.submit([token] * 14, n=4, max_tokens=3, ignore_eos=True)
        assert len(run.step().new_sequences) in (num_started, 1)
        run.drain()
        assert run.scheduler.counters.computed_tokens == 2 * (13 + 4 * 3)


@pytest.mark.parametrize("model", WITH_STATES)
@pytest.mark.parametrize("drafts", [False, True])
@pytest.mark.parametrize("ignore_eos", [False, True])
def test_a_later_turn_computes_only_its_new_tokens_once_for_its_group(model, drafts, ignore_eos):
    run = roomy(model, drafter=Clairvoyant(random.Random(0), 8) if drafts else None)
    for length in range(5, 13):
        prompt = [length] * length
        _, answer = computed_by(run, prompt, max_tokens=30, ignore_eos=ignore_eos)
        computed, _ = computed_by(run, [*prompt, *answer, 1, 2, 3, 4, 5], n=3)
        assert computed - (4 + 3) in (0, 1)  # the answer's last token has been computed if a step was planned ahead


@pytest.mark.parametrize("model", WITH_STATES)
def test_turns_at_the_head_of_the_queue_do_not_evict_the_states_of_those_behind_them(model):
    run = roomy(model, pages=1000, max_model_len=128, max_running=16, states=24)
    episodes = [[episode] * 14 for episode in range(16)]
    for turn in range(3):
        before = run.scheduler.counters.computed_tokens
        ids = [run.submit(episode, max_tokens=20, ignore_eos=True) for episode in episodes]
        run.drain()
        assert not turn or run.scheduler.counters.computed_tokens - before == 16 * (13 + 20)
        episodes = [episode + run.results[i].token_ids + [1] * 13 for episode, i in zip(episodes, ids, strict=True)]


@pytest.mark.parametrize("rewrites", [False, True])
def test_a_busy_episode_does_not_evict_the_state_of_one_that_waits_for_its_tool(rewrites):
    run = roomy("states", pages=1000, max_model_len=200, states=9)

    def play_turn(history):
        computed, answer = computed_by(run, [*history, 77], max_tokens=3)
        history += ([] if rewrites else [77]) + answer + [1] * 9
        return computed

    slow, busy = [2] * 60, [3] * 20
    play_turn(slow)
    costs = [play_turn(busy) for _ in range(8)]
    assert max(*costs[1:], play_turn(slow)) <= 15 + 8 + PAGE


@pytest.mark.parametrize("model", WITH_STATES)
def test_a_later_turn_leaves_a_group_the_state_of_its_prompt(model):
    run = roomy(model, states=8)
    prompt = list(range(30))
    history = prompt + computed_by(run, prompt, n=2, max_tokens=3)[1]
    for _ in range(6):
        history = history + [1] * 5
        history = history + computed_by(run, history, max_tokens=3)[1]
    assert computed_by(run, prompt)[0] == 1


@pytest.mark.parametrize("model", ["windows", "only windows"])
def test_a_later_turn_needs_only_the_last_window_of_a_long_answer(model):
    run = roomy(model, pages=36 if model == "windows" else 8, step_tokens=8, max_model_len=60)
    _, answer = computed_by(run, [1] * 6, max_tokens=43)
    assert computed_by(run, [1] * 6 + answer + [2])[0] == 2


@every_model
@pytest.mark.parametrize("drafts", [False, True])
def test_a_turn_whose_stop_string_was_found_late_resumes_from_its_last_page(model, drafts):
    run = roomy(model, drafter=Clairvoyant(random.Random(0), 2) if drafts else None)
    for length in range(21, 29):
        sample_id = run.submit([length] * 3, max_tokens=60, ignore_eos=True, stop=".")
        while run.scheduler.lengths_of_running(only_with_output=False).get(sample_id, 0) < length + 2:
            run.step()
        run.collect(run.scheduler.end([sample_id], "abort"))
        run.drain()
        kept = ([length] * 3 + run.results[sample_id].token_ids)[:length]
        assert computed_by(run, [*kept, 99])[0] == length % PAGE + 1


@every_model
def test_turns_whose_template_rewrites_the_answer_do_not_start_again_from_the_beginning(model):
    run = roomy(model)
    history = list(range(30))
    costs = []
    for turn in range(4):
        costs.append(computed_by(run, [*history, 77, 78], max_tokens=5)[0] - 4)  # the prompt ends by opening <think>
        history += [turn] * 12
    if MODELS[model].get("saves_within_runs", True):
        assert max(costs[1:]) <= 12 + 8 + PAGE
    else:  # it saves only where the last turn turned out to differ
        assert max(costs[2:]) <= 2 * 12 + 2 + PAGE


@every_model
@pytest.mark.parametrize("together", [False, True])
def test_a_system_prompt_is_computed_once_or_twice_if_the_first_prompt_came_alone(model, together):
    run = roomy(model, step_tokens=16)
    for task in range(6):
        run.submit([9] * 40 + [task] * 20, n=2, max_tokens=1)
        if not together:
            run.drain()
    run.drain()
    times = 2 if "states" in MODELS[model] and not together else 1
    assert run.scheduler.counters.computed_tokens == times * 40 + 6 * (19 + 2)


@every_model
def test_after_a_sync_a_group_computes_its_prompt_once_more(model):
    run = roomy(model)
    run.submit(list(range(21)), n=4, max_tokens=9, ignore_eos=True)
    for _ in range(5):
        run.step()
    run.sync(keep=False)
    before = run.scheduler.counters.computed_tokens
    run.drain()
    assert run.scheduler.counters.computed_tokens - before <= 20 + 4 * 9


def test_pages_that_windows_give_back_serve_more_samples():
    def most_running(window):
        run = Simulation(pages=120, step_tokens=8, max_model_len=80, windows=(window,) * 5)
        for token in range(4):
            run.submit([token] * 60, max_tokens=16, ignore_eos=True)
        sizes = []
        while run.scheduler.has_work:
            run.step()
            sizes.append(run.scheduler.num_running)
        run.drain()
        return max(sizes)

    assert most_running(window=80) == 1
    assert most_running(window=4) >= 3


def test_siblings_share_their_window_pages():
    run = roomy("windows")
    run.submit(list(range(33)), n=4, max_tokens=2, ignore_eos=True)
    run.step()
    slots = run.step().slots.tolist()
    assert len(slots) == 4
    assert all(len({run.page(group, slot, 30) for slot in slots}) == 1 for group in range(4))


@pytest.mark.parametrize("model", WITH_STATES)
@pytest.mark.parametrize("steps", [1, 2, 3])
def test_a_sample_whose_logits_were_not_finite_leaves_no_wrong_state(model, steps):
    run = roomy(model)
    run.submit([1] * 6, max_tokens=9, ignore_eos=True)
    for _ in range(steps + 1):
        run.step()
    run.unread[0].tokens[0] = -1
    run.step()
    failed = run.results.pop(0)
    assert failed.finish_reason == "error"
    run.drain()
    computed_by(run, [1] * 6 + failed.token_ids + [2, 3])
