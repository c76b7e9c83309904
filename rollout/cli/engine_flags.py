"""The engine's options as flags. They are declared here once, and each command names those that it takes."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeVar

from typer import Option

CommandT = TypeVar("CommandT", bound=Callable[..., None])


class _Flag(NamedTuple):
    """The flag for one field of `EngineOptions`."""

    type: Any
    default: object
    help: str
    aliases: tuple[str, ...] = ()  # as SGLang and vLLM spell it


ENGINE_FLAGS = {
    "tokenizer": _Flag(str | None, None, "If not the model's own.", ("--tokenizer-path",)),
    "device": _Flag(str, "auto", "auto, cpu, cuda, or cuda:N for the first GPU to use."),
    "dtype": _Flag(str, "auto", "auto (the checkpoint's), bfloat16, float16 or float32."),
    "compute_dtype": _Flag(str, "auto", "auto (float32 on CPU), or bfloat16: faster, with less exact logprobs."),
    "tp_size": _Flag(int, 1, "Tensor-parallel ranks.", ("--tp", "--tensor-parallel-size")),
    "dp_size": _Flag(int, 1, "Replicas on this host.", ("--dp", "--data-parallel-size")),
    "nnodes": _Flag(int, 1, "Hosts that the tensor-parallel ranks are spread over."),
    "node_rank": _Flag(int, 0, "Which of them this is. Node 0 serves."),
    "dist_init_addr": _Flag(str | None, None, "HOST:PORT at which the others join node 0."),
    "max_model_len": _Flag(int | None, None, "The most tokens in a prompt and its output."),
    "kv_cache_tokens": _Flag(int | None, None, "The size of the KV cache. By default, it follows the free memory."),
    "memory_fraction": _Flag(float | None, None, "Of the free memory, for weights and KV."),
    "gpu_memory_utilization": _Flag(float | None, None, "Of a GPU's whole memory, for all that the engine takes."),
    "colocated": _Flag(bool | None, None, "Leave a GPU's memory to a trainer. By default, if one is found there."),
    "max_running": _Flag(int | None, None, "The most samples in a batch."),
    "threads": _Flag(int | None, None, "CPU threads for each rank."),
    "staging": _Flag(bool | None, None, "Sync into a second copy. By default, if it fits."),
    "initial_weights": _Flag(str, "checkpoint", "checkpoint, random, or none to wait for the first sync."),
    "kernels": _Flag(str, "auto", "auto, triton, flashinfer or reference."),
    "speculation": _Flag(bool, True, "Check draft tokens when that saves time."),
    "deterministic": _Flag(bool, False, "Batch-invariant results, as CPU always has."),
    "timeout": _Flag(float | None, None, "Seconds without progress before a wait fails."),
    "trust_remote_code": _Flag(bool, False, "Run code that comes with the model."),
}


def with_engine_flags(*names: str, before: str | None = None, aliases: bool = False) -> Callable[[CommandT], CommandT]:
    """Adds engine flags to the signature that typer reads. The command gets their values in its `**` parameter.

    In `--help` they come ahead of the parameter named `before`, or else last. With `aliases`, they also have the
    spellings of other engines.
    """

    def add_flags(command: CommandT) -> CommandT:
        signature = inspect.signature(command)
        own = [parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
        position = list(signature.parameters).index(before) if before else len(own)
        added = [_parameter(name, aliases) for name in names]
        vars(command)["__signature__"] = signature.replace(parameters=own[:position] + added + own[position:])
        return command

    return add_flags


def _parameter(name: str, with_aliases: bool) -> inspect.Parameter:
    flag = ENGINE_FLAGS[name]
    spellings = []  # without any, typer derives them from the name
    if with_aliases and flag.aliases:
        spellings = ["--" + name.replace("_", "-"), *flag.aliases]
    annotation = Annotated[flag.type, Option(*spellings, help=flag.help)]  # type: ignore[name-defined]
    return inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=flag.default, annotation=annotation)
