"""The verl plug-in. Every process that imports verl imports this, so it only makes its name known."""

import os

from verl.workers.config.distillation import DistillationTeacherModelConfig
from verl.workers.rollout.base import _ROLLOUT_REGISTRY  # verl has no public way to add an adapter
from verl.workers.rollout.replica import RolloutReplicaRegistry

from trainer_bridge.verl.names import NAME

if os.environ.get("VERL_PLATFORM", "").strip().lower() == "cpu":
    import trainer_bridge.verl.cpu_platform  # noqa: F401


def _replica_class() -> type:
    from trainer_bridge.verl.replica import Replica

    return Replica


_verl_validate_topk = DistillationTeacherModelConfig._validate_topk_logprobs


def _validate_topk(teacher: DistillationTeacherModelConfig, use_topk: bool, topk: int | None) -> None:
    """Lets this engine be a teacher with top-k. verl's own check knows only vLLM and SGLang, by name."""
    if teacher.inference.name != NAME or topk is None:
        _verl_validate_topk(teacher, use_topk, topk)


DistillationTeacherModelConfig._validate_topk_logprobs = _validate_topk
_ROLLOUT_REGISTRY[NAME, "async"] = "trainer_bridge.verl.adapter.ServerAdapter"
RolloutReplicaRegistry.register(NAME, _replica_class)
