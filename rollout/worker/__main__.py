"""A worker's process. Its one argument is its settings, as JSON."""

import faulthandler
import gc
import os
import sys

import msgspec

from rollout.protocol.worker import WorkerSettings
from rollout.worker.frontend_link import FrontendLink


def main() -> None:
    settings = msgspec.json.decode(sys.argv[1], type=WorkerSettings)
    faulthandler.enable()
    frontend_link = FrontendLink(settings)
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")  # a registered buffer would outlive the memory that sleep unmaps
    if settings.options.kernels == "triton" and settings.options.device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported, which torch may do
    with frontend_link.fatal_errors():
        with frontend_link.heartbeat.doing("importing torch", patient=True):
            gc.disable()  # it would take a fifth of the imports' time, and find little to free
            from rollout.worker.startup import serve

            gc.freeze()
            gc.enable()
        serve(settings, frontend_link)


if __name__ == "__main__":
    main()
