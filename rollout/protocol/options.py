"""The options that an engine is started with."""

from typing import Annotated, Any, Literal

import msgspec

from rollout.protocol.errors import InvalidRequest

Positive = Annotated[int, msgspec.Meta(ge=1, le=2**31 - 1)]


class EngineOptions(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The keywords of `Engine` and the flags of `rollout serve`. docs/engine.md explains each."""

    model: str
    tokenizer: str | None = None
    device: Annotated[str, msgspec.Meta(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    compute_dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    tp_size: Positive = 1
    dp_size: Annotated[int, msgspec.Meta(ge=1, le=1024)] = 1
    nnodes: Positive = 1
    node_rank: Annotated[int, msgspec.Meta(ge=0)] = 0
    dist_init_addr: Annotated[str, msgspec.Meta(pattern=r"^.+:\d{1,5}$")] | None = None
    max_model_len: Annotated[int, msgspec.Meta(ge=2)] | None = None
    kv_cache_tokens: Annotated[int, msgspec.Meta(ge=2)] | None = None
    memory_fraction: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    gpu_memory_utilization: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    colocated: bool | Literal["auto"] = "auto"
    max_running: Annotated[int, msgspec.Meta(ge=1, le=8192)] | None = None
    threads: Annotated[int, msgspec.Meta(ge=1, le=1024)] | None = None
    staging: bool | Literal["auto"] = "auto"
    initial_weights: Literal["checkpoint", "random", "none"] = "checkpoint"
    kernels: Literal["auto", "triton", "flashinfer", "reference"] = "auto"
    speculation: bool = True
    deterministic: bool = False
    timeout: Annotated[float, msgspec.Meta(ge=1, le=1e6)] = 60.0
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        if self.compute_dtype == "bfloat16" and self.dtype not in ("auto", "bfloat16"):
            raise ValueError(f"compute_dtype='bfloat16' keeps the weights in bfloat16, so dtype cannot be {self.dtype}")
        if self.tp_size % self.nnodes or self.node_rank >= self.nnodes:
            raise ValueError(f"nnodes={self.nnodes} must divide tp_size={self.tp_size} and be above node_rank")
        if (self.nnodes > 1) != bool(self.dist_init_addr):
            raise ValueError("nnodes above 1 and dist_init_addr, the HOST:PORT of node 0, go together")
        if self.nnodes > 1 and self.dp_size > 1:
            raise ValueError("dp_size needs nnodes=1. Start an engine for each replica, and give the client their URLs")

    @property
    def weight_dtype(self) -> str:
        """The dtype that the options ask of the weights, or "auto"."""
        return "bfloat16" if self.compute_dtype == "bfloat16" else self.dtype

    @classmethod
    def parse(cls, model: Any, **options: Any) -> "EngineOptions":
        """Returns checked options. It also takes paths, torch dtypes and devices, and None for a default."""
        given = {name: value for name, value in ({"model": model} | options).items() if value is not None}
        for name in {"model", "tokenizer", "device"} & given.keys():
            given[name] = str(given[name])
        for name in {"dtype", "compute_dtype"} & given.keys():
            given[name] = str(given[name]).removeprefix("torch.")
        try:
            return msgspec.convert(given, cls)
        except msgspec.ValidationError as error:
            raise InvalidRequest(f"Bad engine option: {error}") from None
