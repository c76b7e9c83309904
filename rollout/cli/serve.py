"""`rollout serve`, as node 0 or as another node, started by hand or by torchrun."""

import logging
import os
import socket
from functools import partial
from typing import Any

import psutil
import uvloop

from rollout.frontend.launcher import WHOLE_HOST, HostTenant
from rollout.frontend.multinode import run_node
from rollout.protocol.errors import InvalidRequest
from rollout.protocol.options import EngineOptions
from rollout.server import run
from rollout.server.auth import ApiKeys, parse_network
from rollout.server.state import ServerOptions
from rollout.utils.cumem import match_sglang_cumem
from rollout.utils.net import free_address, interface_towards

_SGLANG_NAMES = {
    "model_path": "model",
    "context_length": "max_model_len",
    "max_total_tokens": "kv_cache_tokens",
    "max_running_requests": "max_running",
    "mem_fraction_static": "memory_fraction",
}
_REPORTED = ("host", "base_gpu_id", "mem_fraction_static", "enable_memory_saver")  # slime compares them with its own


def _started_by_torchrun() -> bool:
    """Tells whether torchrun has started this process and others. A trainer's child only inherits the variables."""
    if not os.environ.get("TORCHELASTIC_RUN_ID") or os.environ["WORLD_SIZE"] == "1":
        return False
    return "TORCHELASTIC_RUN_ID" not in psutil.Process().parent().environ()


def _torchrun_nodes(flags: dict[str, Any]) -> dict[str, Any]:
    """Returns the flags that make each of torchrun's processes a node.

    The first tells the others a free port through torchrun's store.
    """
    from torch.distributed import rendezvous

    store, node_rank, nnodes = next(rendezvous("env://"))
    key = f"rollout/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/dist_init_addr"
    if node_rank == 0:
        store.set(key, flags["dist_init_addr"] or free_address(interface_towards(os.environ["MASTER_ADDR"])))
    return {
        "nnodes": nnodes,
        "node_rank": node_rank,
        "dist_init_addr": store.get(key).decode(),
        "tp_size": nnodes if flags["tp_size"] == 1 else flags["tp_size"],
    }


def _engine_flags(given: dict[str, Any]) -> dict[str, Any]:
    """Picks the engine's options out of the command's flags, and translates those that are spelt as SGLang's."""
    flags = {name: given[name] for name in EngineOptions.__struct_fields__}
    for sglang_name, name in _SGLANG_NAMES.items():
        value = given[sglang_name]
        if value is None:
            continue
        if flags[name] not in (None, value):
            raise InvalidRequest(f"{name} and {sglang_name} are one setting, but were given two values")
        flags[name] = value
    if flags["model"] is None:
        raise InvalidRequest("Name a model: rollout serve MODEL")
    if given["load_format"] not in ("auto", "safetensors", "dummy"):
        raise InvalidRequest("--load-format must be auto, safetensors or dummy")
    if given["load_format"] == "dummy":
        flags["initial_weights"] = "random"
    if given["base_gpu_id"]:
        if flags["device"] not in ("auto", "cuda"):
            raise InvalidRequest(f"--base-gpu-id cannot go with --device {flags['device']}")
        flags["device"] = f"cuda:{given['base_gpu_id']}"
    if given["enable_deterministic_inference"]:
        flags["deterministic"] = True
    return flags


def _keys(given: dict[str, Any]) -> ApiKeys:
    networks = tuple(parse_network(cidr) for cidr in given["trusted_network"] or ())
    names = (given["host"], socket.gethostname(), socket.getfqdn()) if networks else ()
    return ApiKeys(given["api_key"], given["admin_key"], networks, tuple(name.lower() for name in names))


def _server_options(given: dict[str, Any], port: int) -> ServerOptions:
    return ServerOptions(
        served_model_name=given["served_model_name"],
        weight_version=given["weight_version"],
        random_seed=given["random_seed"],
        max_queue=given["max_queue"],
        max_recorded_bytes=given["max_recorded_bytes"],
        reported={name: given[name] for name in _REPORTED} | {"port": port},
    )


def run_server(given: dict[str, Any]) -> None:
    """Runs a server, or on a node other than 0 only its workers. `given` has all the command's flags."""
    flags = _engine_flags(given)
    keys = _keys(given)
    if given["model_path"]:  # launched as SGLang is; ranks that form a group of their own read this as they start
        match_sglang_cumem()
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    run.log.setLevel(logging.INFO)
    host_share = WHOLE_HOST
    if _started_by_torchrun():
        flags |= _torchrun_nodes(flags)
        host_share = HostTenant(int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]))
    options = EngineOptions.parse(**flags)
    if options.node_rank:
        uvloop.run(run.until_signalled(run_node(options, host_share)))
        return
    listener = run.listen(given["host"], given["port"], keys.api, bool(keys.trusted_networks))
    url = run.url_of(listener)
    run.log.info("Starting at %s", url)
    server_options = _server_options(given, port=listener.getsockname()[1])
    on_ready = partial(run.log.info, "Serving at %s", url)
    uvloop.run(run.serve(options, listener, keys, on_ready, host_share, server_options))
