"""The generation engine for RL post-training of language models."""

from typing import TYPE_CHECKING, Any

from rollout.protocol.errors import (
    EngineUnavailable,
    InvalidRequest,
    InvalidState,
    RolloutError,
    StartupError,
    SyncError,
    Unauthorized,
)
from rollout.protocol.masks import SamplingMask
from rollout.protocol.outputs import RoutedExperts, Sample, SampleDelta, Status, SyncReport
from rollout.protocol.sampling_params import SamplingParams
from rollout.protocol.scoring import Score

if TYPE_CHECKING:
    from rollout.frontend.engine import AsyncEngine, Engine
    from rollout.sync.sources.adapter import Adapter

__all__ = [
    "Adapter",
    "AsyncEngine",
    "Engine",
    "EngineUnavailable",
    "InvalidRequest",
    "InvalidState",
    "RolloutError",
    "RoutedExperts",
    "Sample",
    "SampleDelta",
    "SamplingMask",
    "SamplingParams",
    "Score",
    "StartupError",
    "Status",
    "SyncError",
    "SyncReport",
    "Unauthorized",
]


def __getattr__(name: str) -> Any:
    # Late, because ranks and clients import this package too and have no use for the frontend.
    if name in ("Engine", "AsyncEngine"):
        from rollout.frontend import engine

        return getattr(engine, name)
    if name == "Adapter":
        from rollout.sync.sources.adapter import Adapter

        return Adapter
    raise AttributeError(f"module 'rollout' has no attribute {name!r}")
