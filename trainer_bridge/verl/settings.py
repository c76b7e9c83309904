"""From verl's settings to an engine's options. What the engine cannot honour is refused by name."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from omegaconf import OmegaConf
from verl.utils.torch_dtypes import PrecisionType
from verl.workers.config import RolloutConfig

from rollout.protocol.errors import InvalidRequest
from rollout.protocol.options import EngineOptions
from rollout.weights.layout import dtype_name
from trainer_bridge.verl.names import NAME

_SUPPORTED = {
    "pipeline_model_parallel_size": (1,),
    "expert_parallel_size": (1,),
    "logprobs_mode": ("processed_logprobs",),
    "load_format": ("dummy", "auto", "safetensors"),
    "quantization": (None,),
    "quantization_config_file": (None,),
    "qat.enable": (False, None),
    "mtp.enable": (False, None),
    "over_sample_rate": (0,),
    "prometheus.enable": (False,),
}
_FROM_VERL = {"model", "tp_size", "dp_size", "nnodes", "node_rank", "dist_init_addr", "initial_weights"}
_WEIGHT_FILES = ["*.safetensors", "*.safetensors.index.json"]


def _setting(config: Any, path: str) -> Any:
    for name in path.split("."):
        config = None if config is None else config.get(name)
    return config


def trains_adapter(model: Any) -> bool:
    """Whether verl sends the base weights at most once, and then only a LoRA adapter."""
    has_lora = any(_setting(model, path) for path in ("lora_rank", "lora_adapter_path", "lora.rank"))
    return has_lora and not _setting(model, "lora.merge")


def actor_dtype(config: Any) -> str | None:
    """Returns the dtype that the actor computes in, if `config` is the policy's rollout section and the actor says."""
    actor = OmegaConf.select(config, "..actor") if OmegaConf.is_config(config) and config._get_parent() else None
    strategy = _setting(actor, "strategy")
    if strategy in ("fsdp", "fsdp2"):
        name = _setting(actor, "fsdp_config.mixed_precision.param_dtype") or "bf16"
    elif strategy:
        name = _setting(actor, f"{strategy}.dtype")
    else:
        return None
    return dtype_name(PrecisionType.to_dtype(name)) if name else None


def engine_options(config: Any, computes_in: str | None, device: str) -> dict[str, Any]:
    for path, supported in _SUPPORTED.items():
        if (value := _setting(config, path)) not in supported:
            choices = " or ".join(str(choice) for choice in supported if choice is not None) or "null"
            raise InvalidRequest(f"The engine cannot honour rollout.{path}={value}. Set it to {choices}")
    own = dict(config.engine_kwargs.get(NAME) or {})
    if taken := sorted(_FROM_VERL & own.keys()):
        raise InvalidRequest(f"rollout.engine_kwargs.{NAME} cannot set {', '.join(taken)}: verl's own settings do")
    if own.get("compute_dtype") == "bfloat16":  # which accepts that the logprobs differ from a float32 actor's
        computes_in = "bfloat16"
    if computes_in and "dtype" not in own and config.dtype not in ("auto", computes_in):
        raise InvalidRequest(
            f"The actor computes in {computes_in} but rollout.dtype is {config.dtype}, so their logprobs would differ. "
            f"Set rollout.dtype=auto or, to accept that, +rollout.engine_kwargs.{NAME}.dtype={config.dtype}"
        )
    # verl's default cannot be told from a choice. It leaves a model that takes much of a GPU almost no KV cache.
    is_share_chosen = config.gpu_memory_utilization != RolloutConfig.gpu_memory_utilization
    options = {
        "device": device,
        "dtype": computes_in or config.dtype,
        "tp_size": config.tensor_model_parallel_size,
        "dp_size": config.data_parallel_size,
        "max_model_len": config.max_model_len,
        "colocated": True,  # even a standalone replica shares its GPUs with the buffers of verl's checkpoint engine
        "gpu_memory_utilization": config.gpu_memory_utilization if is_share_chosen else None,
        "max_running": config.max_num_seqs,
        "deterministic": config.full_determinism,
        "initial_weights": "none" if config.load_format == "dummy" else "checkpoint",
    } | own
    EngineOptions.parse("", **options)
    return options


def describe_model(model: Any, folder: Path, with_weights: bool) -> dict[str, Any]:
    """Fills a folder with the model as the actor has it, `override_config` included. Returns its options."""
    model.hf_config.save_pretrained(folder)
    eos: set[int] = set()
    for config in (model.hf_config, model.generation_config):
        ids = getattr(config, "eos_token_id", None)
        eos.update([ids] if isinstance(ids, int) else ids or ())
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": sorted(eos)}))
    if with_weights:
        source = Path(model.local_path)
        if not source.is_dir():
            source = Path(snapshot_download(model.local_path, allow_patterns=_WEIGHT_FILES))
        for pattern in _WEIGHT_FILES:
            for file in source.glob(pattern):
                (folder / file.name).symlink_to(file.absolute())
    return {"tokenizer": model.local_tokenizer_path, "trust_remote_code": model.trust_remote_code}
