"""Clients of `rollout serve`, with the same methods as `Engine` and `AsyncEngine`."""

import os
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, Self

from rollout.client.arguments import command
from rollout.client.asynchronous import AsyncApi
from rollout.client.blocking import BlockingApi
from rollout.client.session import Session
from rollout.protocol.codec import ADMIN_KEY_VARIABLE, API_KEY_VARIABLE
from rollout.protocol.recordings import OpenRecording
from rollout.protocol.sampling_params import SamplingParams, checked_number
from trainer_bridge.http_channel import checked_urls, connect
from trainer_bridge.recordings import AsyncRecording, Recording, record, record_async


class _Client:
    """Comes first among a client's bases, and hands a session to the second."""

    def __init__(
        self,
        url: str | Sequence[str],
        *,
        api_key: str | None = None,
        admin_key: str | None = None,
        timeout: float = 60.0,
    ) -> None:
        """Several URLs are replicas. If neither key is given, they are ROLLOUT_API_KEY and ROLLOUT_ADMIN_KEY.

        A server counts as lost once it has been silent for `timeout` seconds.
        """
        urls = checked_urls(url)
        timeout = checked_number("timeout", timeout, float, 1, 1e6)
        if not (api_key or admin_key):
            api_key = os.environ.get(API_KEY_VARIABLE)
            admin_key = os.environ.get(ADMIN_KEY_VARIABLE)
        self.url = urls[0] if len(urls) == 1 else urls
        self.api_key = api_key
        key = admin_key or api_key  # the admin key opens every route
        self._attach(Session(connect(urls, key, timeout), timeout))

    @classmethod
    def launch(cls, model: Any, **options: Any) -> Self:
        """Starts a private engine on this host, with the options of `Engine`, and blocks until it is ready.

        `model` is a hub id, a folder, or the model being trained, which then gives the weights, the device and the
        dtype. `tokenizer` may be the trainer's own tokenizer object.
        The engine stops with the client. Other processes can reach it with `url` and `api_key`.
        Every rank that holds a sharded or DDP model calls this, and they share one engine on the first rank's host.
        """
        from trainer_bridge.launch import launch  # late, as a remote client has no use for torch or the engine

        client = cls.__new__(cls)
        session, client.url, client.api_key = launch(model, options)
        client._attach(session)
        return client

    def _attach(self, session: Session) -> None:
        super().__init__(session)  # type: ignore[call-arg]


class RolloutClient(_Client, BlockingApi):
    """Has the methods of `Engine`, on one or several servers."""

    def record(self, params: SamplingParams | None = None, **options: Any) -> AbstractContextManager[Recording]:
        """Opens a recording for one run of an agent. Every turn is drawn with `params`, whatever the agent asks for.

        The options are `follow_template`, `max_bytes` and `expires_after`.
        """
        return record(self._session, self.url, command(OpenRecording, params=params or SamplingParams(), **options))


class AsyncRolloutClient(_Client, AsyncApi):
    """Has the methods of `AsyncEngine`, on one or several servers."""

    def record(
        self, params: SamplingParams | None = None, **options: Any
    ) -> AbstractAsyncContextManager[AsyncRecording]:
        opening = command(OpenRecording, params=params or SamplingParams(), **options)
        return record_async(self._session, self.url, opening)
