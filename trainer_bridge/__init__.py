"""The trainer's side of rollout."""

from trainer_bridge.client import AsyncRolloutClient, RolloutClient

__all__ = ["AsyncRolloutClient", "RolloutClient"]
