"""The CPU's counterpart of a CUDA graph: recorded kernel calls that all threads run with no return to Python.

Each call is cut into chunks. A thread takes its own range of chunks, then other threads' unclaimed ones, and moves on
when all are done. A thread that is late or descheduled therefore holds up only a chunk that it has begun.

A kernel's first three arguments are `chunk`, `num_chunks` and its thread's `scratch` memory. The recorded ones follow,
each as a 64-bit word: a tensor as its address, None as a null pointer, and a float as its bits. A count of rows is a
pointer to the count, so that one recording serves every batch size. Strides are in values, not bytes.
"""

from __future__ import annotations

import ctypes
import functools
import inspect
import struct
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core.ccallback import CFunc

from rollout.kernels.batch import RowCount
from rollout.kernels.cpu import simd
from rollout.kernels.cpu.compiler import compiled, helper
from rollout.kernels.cpu.simd import I32, I64, ArgumentTypes, Floats, Longs, address, primitive
from rollout.kernels.cpu.target import IS_ARM
from rollout.kernels.specs import Weight

Argument = torch.Tensor | np.ndarray | Weight | RowCount | int | float | None

_MAX_ARGUMENTS = 24
_ENTRY = 2 + _MAX_ARGUMENTS  # the kernel's address, its number of chunks, its arguments
_LINE = 8  # counters that different threads write are a cache line apart
_SPINS_BEFORE_YIELD = 200


def word(argument: Argument) -> int:
    """Returns the 64-bit word that a kernel gets for an argument. `simd.as_double` reads a float back."""
    match argument:
        case int():
            return argument
        case torch.Tensor():
            return argument.data_ptr()
        case np.ndarray():
            return int(argument.ctypes.data)
        case Weight():
            return argument.data.data_ptr()
        case RowCount():
            return argument.on_device.data_ptr()
        case float():
            return int(struct.unpack("q", struct.pack("d", argument))[0])
    return 0


@functools.cache
def c_function(kernel: CFunc) -> Callable[..., None]:
    """Returns a function that takes words, and runs the kernel on the calling thread without the GIL."""
    assert kernel.address is not None
    words = [ctypes.c_int64] * len(inspect.signature(kernel.__wrapped__).parameters)
    return ctypes.CFUNCTYPE(None, *words)(kernel.address)


def invoke(kernel: CFunc, *arguments: Argument) -> None:
    """Runs a kernel that is not cut into chunks, on this thread."""
    c_function(kernel)(*map(word, arguments))


@helper
def chunk_range(total: int, chunk: int, num_chunks: int) -> tuple[int, int]:
    """Returns the start and the stop of one of `num_chunks` nearly equal parts of range(total)."""
    return total * chunk // num_chunks, total * (chunk + 1) // num_chunks


@primitive(lambda *_: types.int64)
def _fetch_add(builder: ir.IRBuilder, kinds: ArgumentTypes, counter: ir.Value, amount: ir.Value) -> ir.Value:
    return builder.atomic_rmw("add", counter, amount, "acq_rel")


@primitive(lambda *_: types.int64)
def _read(builder: ir.IRBuilder, kinds: ArgumentTypes, counter: ir.Value) -> ir.Value:
    return builder.load_atomic(counter, "acquire", 8)


@primitive(lambda *_: types.void)
def _relax(builder: ir.IRBuilder, kinds: ArgumentTypes, spins: ir.Value) -> None:
    """Waits a moment in a spin loop: with the processor's hint at first, and later by yielding the core."""
    with builder.if_else(builder.icmp_signed("<", spins, I64(_SPINS_BEFORE_YIELD))) as (briefly, at_length):
        with briefly:
            if IS_ARM:
                simd.call(builder, "llvm.aarch64.hint", ir.VoidType(), I32(1))
            else:
                simd.call(builder, "llvm.x86.sse2.pause", ir.VoidType())
        with at_length:
            simd.call(builder, "sched_yield", I32)


@primitive(lambda *_: types.void)
def _call_entry(
    builder: ir.IRBuilder, kinds: ArgumentTypes, entry: ir.Value, chunk: ir.Value, scratch: ir.Value
) -> None:
    """Runs one chunk of the call that `entry` [_ENTRY] records."""
    # The C calling conventions of both processors let a function ignore arguments past its own.
    kernel, num_chunks, *arguments = (builder.load(builder.gep(entry, [I64(index)])) for index in range(_ENTRY))
    kind = ir.FunctionType(ir.VoidType(), [I64] * (3 + _MAX_ARGUMENTS))
    builder.call(builder.inttoptr(kernel, kind.as_pointer()), [chunk, num_chunks, scratch, *arguments])


def _work(
    entries: Longs, num_calls: int, counters: Longs, thread: int, num_threads: int, scratch: Floats, progress: Longs
) -> None:
    """Does one thread's part of the calls in `entries` [num_calls, _ENTRY], with a barrier after each.

    `counters` is [num_threads + 1, num_calls + _LINE]. For each call, row t counts the claims on thread t's chunks, and
    the last row counts the chunks that are done. Thread 0 adds each finished call to `progress` [1].
    """
    stride = num_calls + _LINE
    for call in range(num_calls):
        entry = entries + call * _ENTRY
        done = counters + (num_threads * stride + call)
        num_chunks = entry[1]
        for step in range(num_threads):
            if _read(done) == num_chunks:
                break
            owner = (thread + step) % num_threads
            claimed = counters + (owner * stride + call)
            first, stop = chunk_range(num_chunks, owner, num_threads)
            num_finished = 0
            while first + _read(claimed) < stop:
                chunk = first + _fetch_add(claimed, 1)
                if chunk < stop:
                    _call_entry(entry, chunk, address(scratch))
                    num_finished += 1
            if num_finished:
                _fetch_add(done, num_finished)
        spins = 0
        while _read(done) < num_chunks:
            _relax(spins)
            spins += 1
        if thread == 0:
            progress[0] += 1


class Threads:
    """The threads that run graphs: the caller, and a pool that sleeps between graphs. Owns their scratch memory.

    One thread at a time may use it, though any may read `progress`.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self.progress = torch.zeros(1, dtype=torch.int64)  # the number of kernel calls that have finished
        self._scratch = torch.empty(count, 0)
        self._pool = ThreadPoolExecutor(max(count - 1, 1), "rollout-kernels")

    def reserve_scratch(self, num_floats: int) -> None:
        """Makes sure that each thread has at least this much scratch memory."""
        if num_floats > self._scratch.shape[1]:
            self._scratch = torch.empty(self.count, -(-num_floats // 1024) * 1024)

    def start(self, entries: np.ndarray) -> Callable[[], None]:
        """Sets the pool to work on `entries`, and returns the caller's part, which ends when all is done."""
        work = c_function(compiled(_work))
        counters = np.zeros((self.count + 1, len(entries) + _LINE), np.int64)
        calls = (entries.ctypes.data, len(entries), counters.ctypes.data)
        scratch = self._scratch.data_ptr()
        scratch_bytes = 4 * self._scratch.stride(0)
        progress = self.progress.data_ptr()
        futures = [
            self._pool.submit(work, *calls, thread, self.count, scratch + thread * scratch_bytes, progress)
            for thread in range(1, self.count)
        ]

        def join() -> None:
            # Naming the arrays here, and not `calls`, keeps them alive while the pool has only their addresses.
            work(entries.ctypes.data, len(entries), counters.ctypes.data, 0, self.count, scratch, progress)
            for future in futures:
                if not future.cancel():
                    future.result()

        return join


class CpuGraph:
    """A recording of kernel calls and Python functions. Calling it replays them in order, on the caller's thread.

    It keeps the recorded arguments alive, since it holds their addresses.
    """

    def __init__(self, threads: Threads) -> None:
        self._threads = threads
        self._segments: list[np.ndarray | Callable[[], None]] = []  # entries of consecutive kernels, or a function
        self._entries: list[list[int]] = []  # of the kernels after the last segment
        self._join_first_segment: Callable[[], None] | None = None  # set from `start` until the replay
        self._kept_alive: list[Sequence[Argument]] = []

    def add_kernel(self, kernel: CFunc, num_chunks: int, arguments: Sequence[Argument]) -> None:
        """Records a call of `kernel`, which the threads do in `num_chunks` chunks."""
        assert kernel.address is not None and len(arguments) <= _MAX_ARGUMENTS
        self._kept_alive.append(arguments)
        padding = [0] * (_MAX_ARGUMENTS - len(arguments))
        self._entries.append([kernel.address, num_chunks, *map(word, arguments), *padding])

    def add_function(self, function: Callable[[], None]) -> None:
        """Records Python code, such as a collective, which runs once the kernels before it are done."""
        self._end_segment()
        self._segments.append(function)

    def start(self) -> None:
        """Gives the pool a head start on the next replay."""
        self._end_segment()
        if isinstance(self._segments[0], np.ndarray):
            self._join_first_segment = self._threads.start(self._segments[0])

    def __call__(self) -> None:
        self._end_segment()
        for segment in self._segments:
            if self._join_first_segment is not None:
                run = self._join_first_segment
                self._join_first_segment = None
            elif isinstance(segment, np.ndarray):
                run = self._threads.start(segment)
            else:
                run = segment
            run()

    def _end_segment(self) -> None:
        if self._entries:
            self._segments.append(np.array(self._entries, np.int64))
            self._entries = []
