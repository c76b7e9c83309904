"""How plans get from rank 0 to every rank."""

import contextlib

import msgspec
import zmq

from rollout.protocol.errors import InvalidState
from rollout.protocol.executor import Collect, MemoryChange, Plan, RecordGraphs
from rollout.protocol.outputs import WeightChange
from rollout.protocol.step import StepOutput, StepPlan, TokenMasks, decode_array, encode_array
from rollout.worker.heartbeat import HeartbeatSender
from rollout.worker.memory_manager import MemoryManager
from rollout.worker.model_runner import ModelRunner

_RUNNING_A_STEP = "running a step"


class Worker:
    """Carries out plans on one rank's main thread, and shows each in the heartbeat while it lasts."""

    def __init__(self, runner: ModelRunner, memory: MemoryManager, heartbeat: HeartbeatSender) -> None:
        self.memory = memory
        self._runner = runner
        self._heartbeat = heartbeat

    def launch(self, step: StepPlan) -> None:
        with self._heartbeat.doing(_RUNNING_A_STEP, self._progress):
            self._runner.launch(step)

    def draw_with(self, masks: TokenMasks) -> None:
        with self._heartbeat.doing(_RUNNING_A_STEP, self._progress):
            self._runner.draw_with(masks)

    def collect(self) -> StepOutput:
        with self._heartbeat.doing(_RUNNING_A_STEP, self._progress):
            return self._runner.collect()

    def apply_between_steps(self, change: MemoryChange) -> bool:
        activity = f"changing its memory ({change.__struct_config__.tag})"
        with self._heartbeat.doing(activity, self._progress, patient=isinstance(change, RecordGraphs)):
            return self.memory.apply(change)

    def follow(self, inbox: zmq.Socket) -> None:
        """Carries out rank 0's plans for ever. This is the main loop of every other rank."""
        decoder = msgspec.msgpack.Decoder(Plan, dec_hook=decode_array)
        while True:
            plan = decoder.decode(inbox.recv())
            with contextlib.suppress(InvalidState):  # all ranks refuse together, and rank 0 reports it
                match plan:
                    case StepPlan():
                        self.launch(plan)
                    case TokenMasks():
                        self.draw_with(plan)
                    case Collect():
                        self.collect()
                    case _:
                        self.apply_between_steps(plan)

    def _progress(self) -> int:
        """Returns a number that changes while a long step or a long copy of the weights advances."""
        return self._runner.ops.progress() + self.memory.num_parts_offloaded


class Executor:
    """Sends each plan to the other ranks and then carries it out on rank 0, whose results stand for all."""

    def __init__(self, worker: Worker, followers: list[zmq.Socket]) -> None:
        self._worker = worker
        self._followers = followers

    @property
    def num_kv_pages(self) -> int:
        """The pages of the KV cache that have memory."""
        return self._worker.memory.num_kv_pages

    def launch(self, step: StepPlan) -> None:
        """Queues a step on every rank, and does not wait for it."""
        self._send(step)
        self._worker.launch(step)

    def draw_with(self, masks: TokenMasks) -> None:
        """Queues the rest of the step that awaits its masks."""
        self._send(masks)
        self._worker.draw_with(masks)

    def collect(self) -> StepOutput:
        """Waits for the oldest pending step."""
        self._send(Collect())
        return self._worker.collect()

    def apply_between_steps(self, change: MemoryChange) -> bool:
        """Makes a change on every rank. Returns False if it has left the live weights half written.

        No step may be pending.
        """
        self._send(change)
        is_intact = self._worker.apply_between_steps(change)
        if self._worker.memory.needs_recording:
            self._send(RecordGraphs())
            self._worker.apply_between_steps(RecordGraphs())
        return is_intact

    def measure_change(self) -> WeightChange | None:
        """Returns how much the commit that has just been made has changed rank 0's weights."""
        return self._worker.memory.measure_change()

    def _send(self, plan: Plan) -> None:
        if self._followers:
            encoded = msgspec.msgpack.encode(plan, enc_hook=encode_array)
            for follower in self._followers:
                follower.send(encoded)
