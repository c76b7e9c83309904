"""A rank's process. Its one argument is its settings, as JSON."""

import sys

import msgspec

from rollout.protocol.ranks import RankSettings
from rollout.worker.pulse import Pulse


def main() -> None:
    settings = msgspec.json.decode(sys.argv[1], type=RankSettings)
    pulse = Pulse(settings)
    with pulse.fatal_errors():
        with pulse.doing("importing torch", patient=True):
            from rollout.worker.startup import serve
        serve(settings, pulse)


if __name__ == "__main__":
    main()
