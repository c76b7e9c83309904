"""How an engine is set up."""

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
    tp_size: Positive = 1
    dp_size: Positive = 1
    max_model_len: Annotated[int, msgspec.Meta(ge=2)] | None = None
    kv_cache_tokens: Annotated[int, msgspec.Meta(ge=2)] | None = None
    max_running: Annotated[int, msgspec.Meta(ge=1, le=8192)] = 256
    threads: Annotated[int, msgspec.Meta(ge=1, le=1024)] | None = None
    staging: bool | Literal["auto"] = "auto"
    initial_weights: Literal["checkpoint", "random", "none"] = "checkpoint"
    kernels: Literal["auto", "triton", "flashinfer", "reference"] = "auto"
    deterministic: bool = False
    timeout: Annotated[float, msgspec.Meta(ge=1, le=1e6)] = 60.0
    trust_remote_code: bool = False

    @classmethod
    def parse(cls, model: Any, **options: Any) -> "EngineOptions":
        """Also takes paths, and torch dtypes and devices."""
        given = {name: value for name, value in ({"model": model} | options).items() if value is not None}
        for name in {"model", "tokenizer", "device"} & given.keys():
            given[name] = str(given[name])
        if "dtype" in given:
            given["dtype"] = str(given["dtype"]).removeprefix("torch.")
        try:
            return msgspec.convert(given, cls)
        except msgspec.ValidationError as error:
            raise InvalidRequest(f"Bad engine option: {error}") from None
