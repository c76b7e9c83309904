"""`rollout doctor`: one check after another. Imports come late, so that a broken package is a finding."""

import contextlib
import json
import math
import platform
import sys
import tempfile
from collections.abc import Iterator
from importlib.metadata import requires, version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from packaging.requirements import Requirement

from rollout import RolloutError, SamplingParams
from rollout.kernels.build_tools import BUILD_TOOLS_REMEDY, missing_build_tools
from rollout.protocol.options import EngineOptions
from rollout.protocol.sync_commands import GetSchema

if TYPE_CHECKING:
    import torch

    from trainer_bridge import RolloutClient

_TINY = {"model_type": "llama", "vocab_size": 512, "hidden_size": 512, "num_hidden_layers": 1, "num_attention_heads": 8}
_MAX_SYNCED_VALUES = 2**25
_TRANSPORT_REMEDIES = {
    "ipc": "Sync by broadcast or http. On CPU, ipc needs /proc to show this user's processes",
    "broadcast": "Allow connections on loopback. On a GPU, NCCL_DEBUG=INFO tells more. Or sync by ipc or http",
    "http": "Check the free memory: this transport needs nothing else",
}


@contextlib.contextmanager
def _check(name: str, remedy: str, failures: list[str] | None = None) -> Iterator[None]:
    """Prints a check's name, and its failure if it has one. That ends the command, unless `failures` can note it."""
    print(f"{name:<10}", end=" ", flush=True)
    try:
        yield
    except Exception as error:
        print(f"FAILED {error if isinstance(error, RolloutError) else repr(error)}\n{'':<11}Remedy: {remedy}")
        if failures is None:
            sys.exit(1)
        failures.append(name)


def _check_versions() -> None:
    needs = [need for need in map(Requirement, requires("rollout-engine") or ()) if not need.marker]
    unmet = [need for need in needs if not need.specifier.contains(version(need.name), prereleases=True)]
    if unmet:
        raise RolloutError(", ".join(f"{need} is needed, not {version(need.name)}" for need in unmet))
    found = (f"{name} {version(name)}" for name in ("rollout-engine", "torch", "transformers", "numba"))
    print(f"ok     Python {platform.python_version()}, {', '.join(found)}")


def _check_transports(client: "RolloutClient", devices: "list[torch.device]", failures: list[str]) -> None:
    """Syncs one tensor by each transport. One is enough, so a large model needs no second copy."""
    import torch

    from rollout.weights.layout import DTYPES

    schema = client._session.submit(GetSchema()).result()
    sizes = [(math.prod(shape), name) for name, shape in schema.shapes.items()]
    _, name = max((size, name) for size, name in sizes if size <= _MAX_SYNCED_VALUES)
    all_gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    spare_gpus = [gpu for gpu in all_gpus if gpu not in devices]
    for transport, remedy in _TRANSPORT_REMEDIES.items():
        with _check(transport, remedy, failures):
            device = devices[0]
            if device.type == "cuda" and transport == "broadcast":  # NCCL needs the trainer on a GPU of its own
                device = spare_gpus[0] if spare_gpus else torch.device("cpu")
            values = torch.rand(schema.shapes[name], dtype=DTYPES[schema.dtype], device=device)
            report = client.update_weights_from_tensor({name: values}, transport=transport)
            print(f"ok     {report.bytes / 1e6:.2f} MB from {device}, with matching checksums")


def _examine(model: str, flags: dict[str, Any], failures: list[str]) -> None:
    """Runs the checks in the order of an engine's start. Each uses what the earlier ones have found."""
    options = EngineOptions.parse(model, **flags)
    tp_size = options.tp_size
    with _check("versions", "Install rollout-engine again, so that pip mends what it needs", failures):
        _check_versions()
    with _check("imports", "Install the package that is named again, in a new environment if need be"):
        import torch

        from rollout.frontend.hub import model_folder
        from rollout.models import registry, sharding
        from rollout.weights.layout import DTYPES
        from rollout.worker import hardware, kernel_choice, memory_plan
        from trainer_bridge import RolloutClient

        print(f"ok     CUDA version: {torch.version.cuda}. GPUs seen: {torch.cuda.device_count()}")
    with _check("devices", "Check nvidia-smi, CUDA_VISIBLE_DEVICES and that torch has CUDA, or use --device cpu"):
        devices = [hardware.rank_device(options.device, rank, tp_size) for rank in range(tp_size)]
        cores = hardware.usable_cores()
        gpus = [f"{device}: {torch.cuda.get_device_name(device)}" for device in devices if device.type == "cuda"]
        print("ok    ", ", ".join(gpus) or f"cpu: {cores} cores, {torch.backends.cpu.get_cpu_capability()}")
    if gpus:
        with _check("compiler", BUILD_TOOLS_REMEDY, failures):
            if missing := missing_build_tools():
                raise RolloutError(f"Triton needs {missing}")
            print("ok     Triton has a C compiler and Python.h")
    with _check("model", "Give a hub id or a folder of a supported model. A gated one needs `hf auth login`"):
        config = registry.read_config(model_folder(options), options.trust_remote_code)
        print(f"ok     {config.implementation}, {config.num_layers} layers, {config.max_positions} positions")
        if not config.is_native:
            print(f"{'':<11}The native code lacks {config.native_code_lacks}")
    with _check("kernels", "Install the `cuda` extra for a GPU, or try another --kernels, --dtype or --tp-size"):
        dtype = DTYPES.get(options.weight_dtype, config.dtype)
        ops = kernel_choice.choose_ops(options, config, devices[0], dtype, cores)
        kernel_choice.check_kernels(ops, config, sharding.shard_of(config, 0, tp_size))
        print(f"ok     {type(ops).__name__} agrees with its reference in {ops.weight_dtype}")
    with _check("memory", "End what else holds the device's memory, raise --tp-size, or use --dtype bfloat16"):
        free = min(hardware.free_bytes(device, tp_size) for device in devices)
        total = min(hardware.total_bytes(device) for device in devices)
        plan = memory_plan.plan_memory(options, config, ops, free, total)
        needs = memory_plan.MemoryNeeds(options, config, ops, tp_size, free, total)
        limits = plan.limits
        costs = needs.costs.up_to(limits.max_model_len)
        sizes = {
            "free": free,
            "weights": needs.weights,
            "second copy": needs.weights if plan.staging and not limits.staging_pages else 0,
            "to work in": needs.working,
            "KV": costs.page * limits.first_pages,
        }
        if limits.states:
            sizes["recurrent states"] = costs.state * limits.states_at(limits.first_pages)
        if plan.growth:
            sizes["KV once it has grown"] = costs.page * limits.pages + costs.state * limits.states
        print("ok     GB a rank:", ", ".join(f"{size / 1e9:.2f} {name}" for name, size in sizes.items()))
    with _check("engine", "Check that the checkpoint is whole, and that $TMPDIR can be written"):
        client = RolloutClient.launch(model, **flags)
        if error := client.generate([[1, 2, 3]], SamplingParams(max_tokens=8))[0].error:
            raise RolloutError(error)
        print(f"ok     It generates, with room for {client.status().kv_cache_tokens} tokens of KV")
    with client:
        _check_transports(client, devices, failures)


def run_doctor(model: str | None, **flags: Any) -> None:
    failures: list[str] = []
    with tempfile.TemporaryDirectory(prefix="rollout-doctor-") as folder:
        (Path(folder) / "config.json").write_text(json.dumps(_TINY | {"dtype": "bfloat16"}))
        _examine(model or folder, flags | {"initial_weights": "checkpoint" if model else "random"}, failures)
    sys.exit(1 if failures else 0)
