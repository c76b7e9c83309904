"""How plans get from rank 0 to the other ranks."""

import msgspec
import zmq

from rollout.protocol.plan import Change, Collect, Drawn, Plan, Step
from rollout.protocol.ranks import RankSettings, open_socket
from rollout.worker.pulse import Pulse
from rollout.worker.runner import Runner


def _carry_out(plan: Plan, runner: Runner, pulse: Pulse) -> Drawn | None:
    activity = f"changing its memory ({plan.action})" if isinstance(plan, Change) else "running a step"
    with pulse.doing(activity, runner.ops.progress):
        match plan:
            case Step():
                runner.launch(plan)
            case Collect():
                return runner.collect()
            case Change():
                runner.change(plan)
    return None


class Team:
    """All ranks, as rank 0 sees them."""

    def __init__(self, settings: RankSettings, runner: Runner, pulse: Pulse) -> None:
        self._runner, self._pulse = runner, pulse
        self._followers = [
            open_socket(zmq.Context.instance(), settings.sockets, f"loop-{rank}", inbox=False)
            for rank in range(1, settings.options.tp_size)
        ]

    @property
    def has_weights(self) -> bool:
        return self._runner.has_weights

    def run(self, plan: Plan) -> Drawn | None:
        if self._followers:
            encoded = msgspec.msgpack.encode(plan)
            for follower in self._followers:
                follower.send(encoded)
        return _carry_out(plan, self._runner, self._pulse)


def follow(inbox: zmq.Socket, runner: Runner, pulse: Pulse) -> None:
    decoder = msgspec.msgpack.Decoder(Plan)
    while True:
        _carry_out(decoder.decode(inbox.recv()), runner, pulse)
