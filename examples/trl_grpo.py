"""TRL's GRPOTrainer on the demo's task. `attach` is the only line that differs from plain TRL.

python examples/trl_grpo.py [MODEL] [STEPS]
"""

import re
import sys

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from trainer_bridge import grpo
from trainer_bridge.trl import attach

name = sys.argv[1] if sys.argv[1:] else grpo.MODEL
steps = int(sys.argv[2]) if sys.argv[2:] else 15


def is_right(completions, completion_ids, answer, **_):
    """1 if the sample ends by itself and its last number is the answer."""
    return [
        float(ids[-1] in trainer.eos_token_ids and re.findall(r"\d+", chat[0]["content"])[-1:] == [str(right)])
        for chat, ids, right in zip(completions, completion_ids, answer, strict=True)
    ]


problems = [{"prompt": grpo.question(a, b), "answer": a + b} for a in range(1, 10) for b in range(1, 10)]
config = GRPOConfig(
    max_steps=steps,
    learning_rate=2e-5,
    lr_scheduler_type="constant",
    per_device_train_batch_size=16,
    num_generations=8,
    max_completion_length=12,
    model_init_kwargs={"dtype": "float32"},
    bf16=False,
    activation_checkpointing=False,
    use_cpu=not torch.cuda.is_available(),
    logging_steps=1,
    save_strategy="no",
)
trainer = GRPOTrainer(name, is_right, config, Dataset.from_list(problems))
attach(trainer)
trainer.train()

for entry in trainer.state.log_history[:-1]:
    gap = entry["sampling/sampling_logp_difference/mean"]
    print(f"step {entry['step']}: reward {entry['reward']:.2f}, logprob gap {gap:.0e}")
