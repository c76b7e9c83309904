"""verl's own `main_ppo` teaches a small model to add, on CPU. Arguments are further overrides of verl's settings.

python examples/verl_grpo/train.py
python examples/verl_grpo/train.py trainer.v1.trainer_mode=separate_async actor_rollout_ref.rollout.nnodes=1
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas


def compute_score(solution_str, ground_truth, **_):
    """verl loads this from here. The last number must be the answer, and shorter is better."""
    return float(re.findall(r"\d+", solution_str)[-1:] == [ground_truth]) - len(solution_str) / 1000


def problem(a, b):
    prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"What is {a} + {b}?"}]
    return {"data_source": "sums", "prompt": prompt, "reward_model": {"ground_truth": str(a + b)}}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder) / "sums.parquet"
        pandas.DataFrame(problem(a, b) for a in range(1, 10) for b in range(1, 10)).to_parquet(data)
        settings = [
            # On GPUs, `actor_rollout_ref.rollout.name=rollout` takes the place of these two and of VERL_PLATFORM.
            "hydra.searchpath=[pkg://trainer_bridge.verl]",
            "+preset=cpu",
            f"hydra.run.dir={folder}",
            f"data.train_files={data}",
            f"data.val_files={data}",
            "data.max_prompt_length=64",
            "data.max_response_length=12",
            "data.train_batch_size=4",
            f"reward.custom_reward_function.path={Path(__file__).absolute()}",
            "algorithm.adv_estimator=grpo",
            "actor_rollout_ref.model.path=HuggingFaceTB/SmolLM2-135M-Instruct",
            "actor_rollout_ref.rollout.n=4",
            "actor_rollout_ref.actor.ppo_mini_batch_size=4",
            "actor_rollout_ref.actor.optim.lr=1e-5",
            "trainer.total_training_steps=3",
            "trainer.val_before_train=false",
        ]
        variables = {"VERL_PLATFORM": "cpu", "RAY_USAGE_STATS_ENABLED": "0"}
        command = [sys.executable, "-m", "verl.trainer.main_ppo", *settings, *sys.argv[1:]]
        sys.exit(subprocess.run(command, env=os.environ | variables).returncode)
