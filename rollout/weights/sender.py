"""The sender's side of a sync. It blocks, so tensors are read on the thread and CUDA stream that made them."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from types import TracebackType
from typing import Any, Self

import msgspec
import torch
from torch import Tensor, nn

from rollout.kernels.backends import checked_copy
from rollout.protocol.commands import Command, Piece, SyncAbort, SyncBegin, SyncCommit, SyncHold, SyncOpened, SyncPut
from rollout.protocol.errors import InvalidRequest, InvalidState, RolloutError, SyncError
from rollout.protocol.results import SyncReport
from rollout.weights.layout import DTYPES, dtype_name, parse_dtype
from rollout.weights.ledger import Ledger
from rollout.weights.links import Caller, Link, Links, wait_for_all
from rollout.weights.modules import Merged, checkpoint_name, module_tensors
from rollout.weights.ring import SLOTS

Weights = nn.Module | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]

TRANSPORTS = ("auto", "ipc", "broadcast", "http")
_PIECE_ALIGNMENT = 64  # of offsets in bytes, and of the rows at which a tensor is cut


def _check_pair(pair: Any) -> tuple[str, Tensor | Merged]:
    name, tensor = pair if isinstance(pair, Sequence) and len(pair) == 2 else (None, None)
    if not isinstance(name, str) or not isinstance(tensor, Tensor | Merged):
        raise SyncError(f"Weights must be (name, torch.Tensor) pairs, not {pair!r:.80}")
    source = tensor.base if isinstance(tensor, Merged) else tensor
    parse_dtype(name, dtype_name(source.dtype))
    if hasattr(source, "device_mesh"):
        raise SyncError(f"{name} is a DTensor. Send whole tensors, such as (name, tensor.full_tensor()) one at a time")
    if source.is_meta or source.layout != torch.strided:
        raise SyncError(f"{name} holds no dense values: it is a {source.layout} tensor on {source.device}")
    return checkpoint_name(name), tensor


def _same_memory(a: Any, b: Any) -> bool:
    return (
        isinstance(a, Tensor)
        and isinstance(b, Tensor)
        and a.dtype == b.dtype
        and a.device == b.device
        and a.is_set_to(b)
    )


def on_callers_stream(step: Callable[..., Any]) -> Callable[..., Any]:
    """For running on another thread, behind the GPU work that this one has queued."""
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    def run(*arguments: Any) -> Any:
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            return step(*arguments)

    return run


class Sync:
    """One transaction. Leaving the `with` block commits it and sets `report`; an exception aborts it."""

    def __init__(self, caller: Caller, links: Links, begin: SyncBegin, transport: str) -> None:
        if transport not in TRANSPORTS:
            raise InvalidRequest(f"transport must be one of {', '.join(TRANSPORTS)}, not {transport!r}")
        self.report: SyncReport | None = None
        self._is_open = False
        self._caller, self._links, self._begin, self._transport = caller, links, begin, transport
        self._link: Link | None = None
        self._failure: BaseException | None = None
        self._asking: Future[Any] | None = None
        self._interrupted = False
        self._in_transit: list[list[Future[Any]]] = [[] for _ in range(SLOTS)]
        self._pieces: list[Piece] = []
        self._buckets_sent = self._filled = 0

    def __enter__(self) -> Self:
        self._started = time.perf_counter()
        self._opened: SyncOpened = self._ask(self._begin)
        self._ledger, self._is_open = Ledger(self._opened.schema), True
        self._hold()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is not None:
            self._abort(error)
            return
        with self._aborting_on_error():
            self._ledger.close(self._begin.partial)
            self._send_bucket()
            wait_for_all([future for futures in self._in_transit for future in futures])
            commit = SyncCommit(sync_id=self._opened.sync_id, checksums=self._ledger.checksums)
            report = self._ask(commit)
        self._is_open = False
        self.report = msgspec.structs.replace(report, seconds=time.perf_counter() - self._started)

    def put(self, name: str, tensor: Tensor | Merged) -> None:
        """The tensor has been read when this returns, so its memory can be used again."""
        with self._aborting_on_error(), torch.no_grad():
            name, tensor = _check_pair((name, tensor))
            self._ledger.admit([(name, tuple(tensor.shape), 0, None)])
            self._link = link = self._link or self._links.get(self._transport, self._opened, tensor.device)
            dtype, width = DTYPES[self._opened.schema.dtype], tensor.shape[1:].numel()
            row, total = 0, tensor.shape[0]
            while row < total:
                room = (link.buckets.shape[1] - self._filled) // (width * dtype.itemsize)
                rows = total - row if room >= total - row else room // _PIECE_ALIGNMENT * _PIECE_ALIGNMENT
                if not rows and self._filled:
                    self._send_bucket()
                    continue
                values, slot = tensor[row : row + (rows or room)], self._buckets_sent % SLOTS
                wait_for_all(self._in_transit[slot])
                size = values.numel() * dtype.itemsize
                target = link.buckets[slot, self._filled : self._filled + size].view(dtype).view(values.shape)
                checked_copy(values, target, row * width, width, partial(self._ledger.tally, name))
                self._pieces.append(Piece(name, dtype_name(dtype), tuple(tensor.shape), row, len(values), self._filled))
                self._filled += -(-size // _PIECE_ALIGNMENT) * _PIECE_ALIGNMENT
                row += len(values)

    def put_all(self, weights: Weights) -> None:
        """Where all names are known at once, they are checked before any bytes move."""
        with self._aborting_on_error():
            pairs: Any = module_tensors(weights) if isinstance(weights, nn.Module) else weights
            pairs = list(pairs.items()) if isinstance(pairs, Mapping) else pairs
            if not isinstance(pairs, Iterable) or isinstance(pairs, str):
                raise SyncError(f"Weights must be a module, a mapping or (name, tensor) pairs, not {weights!r:.80}")
            if isinstance(pairs, Sequence):
                pairs = list(map(_check_pair, pairs))
                spans = ((name, tuple(tensor.shape), 0, None) for name, tensor in pairs)
                Ledger(self._opened.schema).admit(spans, complete=not self._begin.partial)
                by_name, aliases = dict(pairs), self._opened.schema.aliases
                pairs = [pair for pair in pairs if not _same_memory(pair[1], by_name.get(aliases.get(pair[0])))]
            for pair in pairs:
                self.put(*_check_pair(pair))

    def interrupt(self) -> None:
        """Makes a step that is running on another thread fail soon."""
        self._interrupted = True
        if self._asking:
            self._asking.cancel()

    def _ask(self, command: Command) -> Any:
        """The engine aborts the sync if this call is cancelled."""
        self._asking = self._caller.submit(command)
        try:
            return self._asking.result()
        finally:
            self._asking.cancel()

    def _send_bucket(self) -> None:
        if self._link and self._pieces:
            self._ledger.check_values()
            number, slot = self._buckets_sent, self._buckets_sent % SLOTS
            put = SyncPut(
                sync_id=self._opened.sync_id, pieces=self._pieces, number=number, slot=slot, size=self._filled
            )
            self._in_transit[slot] = self._link.send(put)
            self._pieces, self._filled, self._buckets_sent = [], 0, number + 1

    def _hold(self, last: Future[bool] | None = None) -> None:
        """Keeps a call open at the engine, which is how it notices at once that this process has died."""
        if last is None or (self._is_open and not last.cancelled() and not last.exception() and last.result()):
            with contextlib.suppress(RolloutError):
                self._caller.submit(SyncHold(sync_id=self._opened.sync_id)).add_done_callback(self._hold)

    @contextlib.contextmanager
    def _aborting_on_error(self) -> Iterator[None]:
        if self._failure:
            raise SyncError(f"This sync has been aborted: {self._failure}") from self._failure
        if not self._is_open:
            raise InvalidState("A sync takes tensors only inside its `with` block")
        try:
            if self._interrupted:
                raise SyncError("The sync was cancelled")
            yield
        except BaseException as error:
            self._abort(error)
            raise

    def _abort(self, cause: BaseException) -> None:
        if self._is_open:
            self._is_open, self._failure = False, cause
            self._links.close()
            with contextlib.suppress(RolloutError):  # an engine that cannot be told aborts by itself
                self._caller.submit(SyncAbort(sync_id=self._opened.sync_id)).result()
