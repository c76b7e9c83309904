"""The rewards of `rollout generate`, and pass@k against counting every choice of k samples."""

import asyncio
import itertools
import json
import random
import statistics
import sys

import numpy as np
import pytest

from rollout import InvalidRequest
from rollout.cli.main import app
from rollout.cli.rewards import evaluate


def rows_for(groups):
    return [
        {"prompt_index": index, "sibling": sibling, "score": score}
        for index, group in enumerate(groups)
        for sibling, score in enumerate(group)
    ]


async def slowly(row):
    await asyncio.sleep(0.001 * (1 - row["score"]))
    return np.float32(row["score"])


@pytest.mark.parametrize("function", [lambda row: row.pop("score"), slowly], ids=["plain", "async"])
def test_pass_at_k_is_the_share_of_choices_that_include_a_pass(function, tmp_path):
    rng = random.Random(0)
    groups = [rng.choices([0, 0.25, 0.5, 1], [6, 2, 1, 1], k=6) for _ in range(30)]
    metrics = evaluate(function, rows_for(groups), 6, 0.5, tmp_path / "rewards")
    expected = {"mean reward": np.mean(groups)}
    for k in (1, 2, 4, 6):
        choices = [choice for group in groups for choice in itertools.combinations(group, k)]
        expected[f"pass@{k}"] = statistics.mean(max(choice) >= 0.5 for choice in choices)
    assert metrics == pytest.approx(expected)
    lines = [json.loads(line) for line in (tmp_path / "rewards").read_text().splitlines()]
    assert [tuple(line.values()) for line in lines] == [tuple(row.values()) for row in rows_for(groups)]


@pytest.mark.parametrize(("score", "cause"), [(None, "not None"), ("1", "not '1'"), (np.nan, "not nan")])
def test_a_bad_reward_names_its_row_and_leaves_the_earlier_rewards(score, cause, tmp_path):
    (tmp_path / "rewards").write_text("earlier")
    with pytest.raises(InvalidRequest, match=f"(?s)prompt_index 1, sibling 0.*{cause}"):
        evaluate(lambda row: row["score"], rows_for([[1], [score]]), 1, 1, tmp_path / "rewards")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize(
    ("reward", "cause"),
    [
        ("grader.py", "FILE.py:FUNCTION"),
        ("absent.py:f", "No such file"),
        ("grader.py:absent", "no attribute"),
        ("grader.py:LIMIT", "not a callable"),
        ("grader.py:of_two", "argument: 'answer'"),
    ],
)
def test_a_reward_that_cannot_work_is_refused_before_the_model_is_looked_for(reward, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "grader.py").write_text("LIMIT = 1\ndef of_two(text, answer): ...\n")
    (tmp_path / "p").write_text('"a"\n')
    with pytest.raises(InvalidRequest, match=cause):
        app(["generate", "no-model", "p", "-o", "s", "--reward", reward], standalone_mode=False)
