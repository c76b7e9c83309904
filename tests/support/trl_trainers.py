"""Stock TRL trainers at a tiny size. As a script, one process of a job that trains with `attach`."""

import json
import sys
from pathlib import Path

import pytest
import trl
from datasets import Dataset
from peft import LoraConfig
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from rollout import InvalidState
from trainer_bridge.trl import attach

GAP = "sampling/sampling_logp_difference"
PLAIN = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "model_init_kwargs": {"dtype": "float32"}}
PLAIN |= {"report_to": [], "logging_steps": 1, "save_strategy": "no", "lr_scheduler_type": "constant"}
PLAIN |= {"disable_tqdm": True}
# At a higher learning rate the policy can collapse in two steps, which leaves no gradient.
TINY = {"max_steps": 3, "learning_rate": 1e-3, "max_completion_length": 8, "num_generations": 4}
TINY |= {"per_device_train_batch_size": 8, "per_device_eval_batch_size": 8}
CHATS = Dataset.from_dict({"prompt": [[{"role": "user", "content": f"w{8 + i} " * (1 + i)}] for i in range(8)]})
LORA = {"peft_config": LoraConfig(r=4, target_modules="all-linear")}
TOOLS = {"max_completion_length": 40, "max_tool_calling_iterations": 3}


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def tiny_trainer(folder, output, kind="GRPO", given=None, **settings):
    """`drawn` has the step and the completions of each rollout."""

    def reward(completion_ids, trainer_state, **_):
        trainer.drawn.append((trainer_state.global_step, completion_ids))
        return [sum(ids) % 5 / 5 for ids in completion_ids]

    config = getattr(trl, f"{kind}Config")(str(output), **PLAIN | TINY | settings)
    data = {"train_dataset": CHATS, "eval_dataset": CHATS.select(range(4))}
    trainer = getattr(trl, f"{kind}Trainer")(str(folder), reward, config, **data | (given or {}))
    trainer.drawn = []
    return trainer


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def one_process(folder, output):
    # Six samples a process, so one group of four is split between two.
    settings = TOOLS | {"per_device_train_batch_size": 6, "ddp_backend": "gloo", "top_k": 12}
    trainer = tiny_trainer(folder, output, given={"tools": [add]}, vllm_enable_sleep_mode=True, **settings)
    rank = trainer.accelerator.process_index
    with attach(trainer) as backend:
        trainer.train()
        result = {"gaps": logged(trainer, f"{GAP}/max"), "calls": logged(trainer, "tools/call_frequency")}
        result |= {"drawn": trainer.drawn, "url": backend.client.url, "version": backend.last_sync.version}
        backend.sync_weights()

        unwrapped = tiny_trainer(folder, output, **settings)
        late = attach(unwrapped, backend.client)
        result["gaps"].append(unwrapped.evaluate()[f"eval_{GAP}/max"])
        result["uneven"] = [len(late.complete([[5]] * count)) for count in (2 * rank, 1 - rank)]
        with pytest.raises(InvalidState, match="eval_on_start"):
            unwrapped.train()

    # accelerate shards only on GPUs, so this is done by hand, and evaluation stands in for training.
    sharded = tiny_trainer(folder, output, **settings)
    fully_shard(sharded.model, mesh=init_device_mesh("cpu", (2,)))
    with attach(sharded):
        result["gaps"].append(sharded.evaluate()[f"eval_{GAP}/max"])
    Path(output, f"{rank}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    one_process(*sys.argv[1:])
