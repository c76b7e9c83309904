"""Constraints without an engine: each family's reasoning, and slow grammars in the scheduler against a mock rank."""

import random
import re
from concurrent.futures import Future

import numpy as np
import pytest
from support import byte_tokenizer, saved
from support.chat_models import chat_tokenizer
from support.mock_rank import STOP, Clairvoyant, Simulation

from rollout import InvalidRequest, SamplingParams
from rollout.constraints.allowed_tokens import AllowedTokens, allows
from rollout.constraints.grammars import GrammarCompiler, grammar_of, vocabulary_of
from rollout.frontend.constraint_builder import ConstraintBuilder
from rollout.frontend.tokenizer import Tokenizer
from rollout.protocol.constraints import Constraint
from rollout.protocol.structured_outputs import StructuredOutputs
from rollout.scheduler import constraint_manager

OSS_THINKS = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
OSS_FINAL = "<|channel|>final<|message|>"


def follower(tmp_path, template, params, **variables):
    """Returns a function that says whether a reply to a chat is allowed, and may end there."""
    tokenizer = Tokenizer(saved(chat_tokenizer(template), tmp_path), False)
    prompt = tokenizer.encode_chat([{"role": "user", "content": "Use <think>"}], variables=variables)
    constraint = ConstraintBuilder(tokenizer).build(prompt, params, {tokenizer.eos_id})
    compiler = GrammarCompiler(vocabulary_of(chat_tokenizer(template)))

    def is_allowed(reply):
        matcher = compiler.compile(constraint.grammar) if constraint.grammar else None
        allowed = AllowedTokens(constraint, 300, matcher, compiler.eos_id)
        for token in [*chat_tokenizer(template).encode(reply), tokenizer.eos_id]:
            mask = allowed.mask()
            if mask is not None and not allows(mask, token):
                return False
            allowed.fork().extend([token])  # as a draft token, which must leave no trace
            assert np.array_equal(allowed.mask(), mask)
            allowed.extend([token])
        return True

    return is_allowed


@pytest.mark.parametrize(
    ("template", "variables", "good", "bad"),
    [
        ("qwen3", {}, ["42", "<think>hm</think>\n42", "<think></think>42"], ["<think>42", "<think>hmm</think>42"]),
        ("qwen3", {"enable_thinking": False}, ["42"], ["<think>hm</think>42", "\n42"]),
        ("qwen3_5_think", {}, ["hm</think>42"], ["42", "hmm</think>42", "h</think>4"]),
        ("glm4moe", {}, ["42", "<think>hm</think>42", "\n<think>hm</think>\n42"], ["hm</think>42"]),
        ("gemma4", {"enable_thinking": True}, ["42", "<|channel>thought\nh<channel|>42"], ["<|channel>x<channel|>42"]),
        ("gptoss", {}, [f"{OSS_FINAL}42", f"{OSS_THINKS}{OSS_FINAL}42"], ["42", f"{OSS_THINKS}42"]),
    ],
)
def test_a_model_may_reason_within_its_budget_before_its_answer(tmp_path, template, variables, good, bad):
    is_allowed = follower(tmp_path, template, SamplingParams(regex="42", thinking_budget=2), **variables)
    assert [reply for reply in good + bad if is_allowed(reply)] == good


def test_a_model_that_does_not_reason_has_no_budget(tmp_path):
    with pytest.raises(InvalidRequest, match="thinking_budget needs"):
        follower(tmp_path, "llama3_1", SamplingParams(thinking_budget=2))


def test_json_has_limited_white_space_and_choices_are_literal(tmp_path):
    is_allowed = follower(tmp_path, "llama3_1", SamplingParams(json_schema={"type": "object"}))
    assert is_allowed('{"a":[1,2]}') and is_allowed('{\n    "a": [\n        1\n    ]\n}')
    assert not is_allowed("{" + " " * 60 + "}") and not is_allowed("{} ")
    choices = ["a.b", "1/2 (x|y) \\d", "-\n$^"]
    is_allowed = follower(tmp_path, "llama3_1", SamplingParams(**StructuredOutputs(choice=choices).to_fields()))
    assert all(map(is_allowed, choices)) and not is_allowed("axb")


LETTERS = "abcdefghijklmXY"  # the mock draws a to m, and a ends a sample. A wrong draft token may be X
REGEX = "[b-m]*|([b-m]{3})*X|[b-m]*bY"
MODELS = [{}, {"states": 32}, {"states": 32, "saves_within_runs": False}, {"windows": (6, 9)}]


class SlowGrammars(Simulation):
    """Constrains half of the requests. Their grammar turns slow at random, and its thread works when it likes."""

    vocab_size = len(LETTERS)

    def __init__(self, rng, monkeypatch, **limits):
        super().__init__(drafter=Clairvoyant(rng, 6), max_running=6, **limits)
        self.rng, self.monkeypatch, self.jobs, self.constrained, self.num_void = rng, monkeypatch, [], {}, 0
        self.scheduler.constraints.vocabulary = vocabulary_of(byte_tokenizer(LETTERS))
        monkeypatch.setattr(constraint_manager.concurrent.futures.ThreadPoolExecutor, "submit", self.postpone)
        monkeypatch.setattr(constraint_manager, "_QUICK_MASK_SHARE", -1)
        monkeypatch.setattr(constraint_manager, "_MAX_SECONDS_A_STEP", -1)
        add = self.scheduler.add

        def add_with_constraint(requests):
            (request,) = requests
            if rng.random() < 0.5:
                request.constraint = Constraint(stop_ids=(STOP,), grammar=grammar_of(SamplingParams(regex=REGEX)))
                self.constrained |= dict.fromkeys(request.seeds, len(request.prompt_ids))
            add(requests)

        self.scheduler.add = add_with_constraint

    def postpone(self, function, *arguments):
        self.jobs.append((Future(), function, arguments))
        return self.jobs[-1][0]

    def change_speed(self):
        if self.rng.random() < 0.15:
            self.monkeypatch.setattr(constraint_manager, "_QUICK_MASK_SECONDS", self.rng.choice([-1, 9, 9]))
        while self.jobs and self.rng.random() < 0.5:
            future, function, arguments = self.jobs.pop(0)
            if future.set_running_or_notify_cancel():
                future.set_result(function(*arguments))

    def store_kv(self, rows):
        self.prefixes = super().store_kv(rows)
        return self.prefixes

    def step(self):
        self.change_speed()
        step = self.scheduler.plan()
        if step:
            self.run(step)
        self.finish_steps(1 if step else 0)
        self.change_speed()
        if not step:
            return
        masks = self.scheduler.token_masks() if step.awaits_masks else None
        for index, row in enumerate(step.output_sources.tolist()):
            if (prompt_length := self.constrained.get(self.seeds[step.slots[row]])) is None:
                continue
            if masks and masks.rows[index]:
                text = "".join(LETTERS[token] for token in self.prefixes[row][prompt_length:])
                expected = [bool(re.fullmatch(REGEX, text + letter)) for letter in ["", *LETTERS[1:]]]
                assert [allows(masks.masks[masks.rows[index] - 1], token) for token in range(15)] == expected
            else:
                self.unread[-1].tokens[index] = 12 + len(LETTERS)  # a sample that took this would fail `drain`
                self.num_void += 1


@pytest.mark.parametrize("model", MODELS, ids=str)
def test_every_token_is_drawn_under_its_own_mask_however_slow_the_grammar(model, monkeypatch):
    runs = []
    for seed in range(12):
        rng = random.Random(seed)
        pages = rng.choice([16, 60]) * (1 + len(model.get("windows", ())))
        runs.append(run := SlowGrammars(rng, monkeypatch, pages=pages, **model))
        for _ in range(150):
            event = rng.random()
            if event < 0.12:
                run.submit([3, 1, 2, 1, 1, 2, 3, 3, 0][: rng.randint(1, 9)], n=rng.choice([1, 3]), max_tokens=25)
            elif event < 0.14:
                unfinished = [sample_id for sample_id, result in run.results.items() if not result.finish_reason]
                run.collect(run.scheduler.end(unfinished[:1], "abort"))
            elif event < 0.16:
                run.sync(keep=event < 0.15)
            elif run.scheduler.has_work:
                run.step()
        run.drain()
        assert not run.scheduler.constraints
    assert sum(run.num_void for run in runs) > 20 and sum(run.scheduler.counters.preemptions for run in runs)


def test_a_grammar_that_never_answers_holds_up_no_other_sample(monkeypatch):
    run = SlowGrammars(random.Random(0), monkeypatch)
    run.change_speed = lambda: None
    for _ in range(5):
        run.submit([1, 2, 3], max_tokens=20, ignore_eos=True)
    for _ in range(50):
        run.step()
    finished = {sample_id for sample_id, result in run.results.items() if result.finish_reason}
    assert run.constrained and finished and finished == run.results.keys() - run.constrained
