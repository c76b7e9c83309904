"""Clients of `rollout serve`, with the same methods as `Engine` and `AsyncEngine`."""

import os
from collections.abc import Sequence
from typing import Any, Self

from rollout.api.asynchronous import AsyncApi
from rollout.api.blocking import BlockingApi
from rollout.api.session import Session
from rollout.protocol.params import checked_number
from trainer_bridge.http import HttpChannel, checked_url


class _Client:
    """Comes first among a client's bases, and hands a session to the second."""

    def __init__(self, url: str | Sequence[str], *, api_key: str | None = None, timeout: float = 60.0) -> None:
        """`api_key` defaults to ROLLOUT_API_KEY. A call fails once the server has been silent for `timeout` seconds."""

        async def connect() -> HttpChannel:
            return HttpChannel(self.url, self.api_key, timeout)

        self.url, self.api_key = checked_url(url), api_key or os.environ.get("ROLLOUT_API_KEY")
        timeout = checked_number("timeout", timeout, float, 1, 1e6)
        self._attach(Session(connect()))

    @classmethod
    def launch(cls, model: Any, **options: Any) -> Self:
        """Starts a private engine on this host, with the options of `Engine`, and blocks until it is ready.

        `model` is a hub id, a folder, or the model being trained, which then gives the weights, the device and the
        dtype. The engine stops with the client. Other processes can reach it with `url` and `api_key`.
        """
        from trainer_bridge.launch import launch  # late, as a remote client has no use for torch or the engine

        session, server = launch(model, options)
        client = cls.__new__(cls)
        client.url, client.api_key = server.url, server.api_key
        client._attach(session)
        return client

    def _attach(self, session: Session) -> None:
        super().__init__(session)  # type: ignore[call-arg]


class RolloutClient(_Client, BlockingApi):
    pass


class AsyncRolloutClient(_Client, AsyncApi):
    pass
