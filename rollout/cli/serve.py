"""`rollout serve`, as node 0 or as another node, started by hand or by torchrun."""

import logging
import os
import socket
from typing import Any

import psutil
import uvloop

from rollout.engine.nodes import run_node
from rollout.engine.processes import WHOLE_HOST, HostShare
from rollout.protocol.options import EngineOptions
from rollout.protocol.post import family_of, interface_towards, with_port
from rollout.server import run


def _torchrun_nodes(flags: dict[str, Any]) -> dict[str, Any]:
    """Each process that torchrun starts is a node. The first tells the others a free port through torchrun's store."""
    from torch.distributed import rendezvous

    store, rank, size = next(rendezvous("env://"))
    key = f"rollout/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/dist_init_addr"
    if rank == 0:
        address = interface_towards(os.environ["MASTER_ADDR"])
        with socket.create_server((address, 0), family=family_of(address)) as probe:
            store.set(key, flags["dist_init_addr"] or with_port(address, probe.getsockname()[1]))
    nodes = {"nnodes": size, "node_rank": rank, "dist_init_addr": store.get(key).decode()}
    return nodes | {"tp_size": size if flags["tp_size"] == 1 else flags["tp_size"]}


def run_server(flags: dict[str, Any], host: str, port: int, api_key: str | None) -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    run.log.setLevel(logging.INFO)
    share, launcher = WHOLE_HOST, os.environ.get("TORCHELASTIC_RUN_ID")
    # A trainer's child inherits torchrun's variables, but its parent has them too.
    if (
        launcher
        and os.environ["WORLD_SIZE"] != "1"
        and "TORCHELASTIC_RUN_ID" not in psutil.Process().parent().environ()
    ):
        flags |= _torchrun_nodes(flags)
        share = HostShare(int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]))
    options = EngineOptions.parse(**flags)
    if options.node_rank:
        uvloop.run(run.until_signalled(run_node(options, share)))
        return
    listener = run.listen(host, port, api_key)
    url = run.url_of(listener)
    run.log.info("Starting at %s", url)
    uvloop.run(run.serve(options, listener, api_key, lambda: run.log.info("Serving at %s", url), share))
