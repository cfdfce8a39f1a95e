"""Sampling Python's stacks, in every process of a launch.

The main thread's time on the CPU is sampled by a timer of that time, whose signal never wakes a
call that sleeps. Its other time, and the other threads', is sampled by a thread. A thread alone
would be biased, since it gets the interpreter's lock only at torch's operators.

Each process adds its samples to a file of its own, which the host reads.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import atexit
import ctypes
import json
import os
import struct
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from types import CodeType, FrameType
from typing import Any, NamedTuple

from pytest_hwbench.worker.frames import (
    Position,
    describe,
    describe_function,
    library_path,
    whole_stack,
)
from pytest_hwbench.worker.private.imports import when_imported

VARIABLE = "HWBENCH_SAMPLES"
SAMPLES = "samples"
"""The folder, in the launch's, with a file for each process."""
JOB_PERIOD = 0.01
"""Seconds between samples in a launch that is timed. They cost it about half a percent."""
PROFILE_PERIOD = 0.002

_SIGNAL = _signal.SIGURG  # Nobody's script uses it, and a process with no handler ignores it.
_CLOCK_THREAD_CPUTIME_ID, _SIGEV_THREAD_ID = 3, 4
_THREAD_PERIODS = 2.5
_FLUSH_SECONDS = 0.5
_WAITING_FILES = (
    *("/selectors.py", "/threading.py", "/queue.py", "/queues.py", "/connection.py"),
    *("/subprocess.py", "/popen_fork.py", "/futures/thread.py"),
)


class _Sample(NamedTuple):
    """One look at one thread."""

    stack: list[Position]
    seconds: float
    within: str | None = None
    in_thread: bool = False
    is_blocked: bool = False
    has_no_grad: bool = False
    grown_bytes: int = 0


current: "Sampler | None" = None


def start(folder: str, period: float) -> "Sampler":
    """Sample this process, and every Python that it starts."""
    global current
    is_child = VARIABLE in os.environ
    os.environ[VARIABLE] = json.dumps([folder, period])
    current = Sampler(folder, period, is_child=is_child)
    os.register_at_fork(after_in_child=_start_in_fork)
    atexit.register(_finish)
    # multiprocessing's children run this as they end, and not `atexit`.
    when_imported("threading", lambda threading: threading._register_atexit(_flush))
    when_imported("torch._dynamo.eval_frame", _hide_from_compiler)
    return current


def start_if_inherited() -> None:
    if VARIABLE in os.environ and current is None:
        start(*json.loads(os.environ[VARIABLE]))


def _start_in_fork() -> None:
    global current
    if current:
        current = Sampler(current.folder, current.period, is_child=True)


def _flush() -> None:
    if current:
        current.flush()


def _finish() -> None:
    if current:
        current.suspend()
        current.is_over = True


def _hide_from_compiler(_: object) -> None:
    """A signal can arrive under torch.compile, which would then try to compile its handler."""
    with suppress(AttributeError):
        frames = sys.modules["torch"]._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(
            Sampler._on_signal.__code__, frames._FrameExecStrategy(skip, skip)
        )


class Sampler:
    """One process's sampler. It starts at once."""

    def __init__(self, folder: str, period: float, *, is_child: bool) -> None:
        self.folder, self.period, self.is_over = folder, period, False
        self._is_child = is_child
        self._file = f"{folder}/{os.getpid()}.jsonl"
        self._samples: list[_Sample] = []
        self._functions: dict[int, CodeType] = {}
        """The libraries' that the host has been told of. A code object is slow to hash."""
        self._has_no_grad = False
        self._running = True
        self._main, self._main_id = _thread.get_ident(), _thread.get_native_id()
        self._cpu_seconds = time.thread_time()
        self._anonymous_bytes = _anonymous_bytes()
        # A worker's stack goes on into that of the parent which forked it.
        process: Any = sys.modules.get("multiprocessing.process")
        self._root: CodeType | None = process and process.BaseProcess._bootstrap.__code__
        self._write([{"is_child": is_child}])
        self._set_timer = _timer(self._main_id, period)
        _signal.signal(_SIGNAL, self._on_signal)
        _signal.siginterrupt(_SIGNAL, False)
        self._set_timer()
        # Not a `threading.Thread`, which the job would see among its own.
        _thread.start_new_thread(self._watch, (time.pthread_getcpuclockid(self._main),))

    def suspend(self) -> None:
        """Stop for a pause, and let the host have the samples so far."""
        self._running = False
        self.flush()

    def resume(self) -> None:
        self._cpu_seconds = time.thread_time()
        self._running = True

    def flush(self) -> None:
        samples, self._samples = self._samples, []
        lines: list[dict[str, Any]] = []
        functions, own_lines = {}, {}
        for stack, *fields in samples:
            frames: list[int] = []
            for code, line in stack:
                if not library_path(code.co_filename):
                    own_lines[f"{id(code)} {line}"] = code, line
                elif id(code) not in self._functions:
                    functions[id(code)] = describe_function(code)
                self._functions[id(code)] = code  # Its id then stays its own.
                frames += id(code), line
            lines.append({"sample": [frames, *fields]})
        if lines:
            described = {key: describe(position) for key, position in own_lines.items()}
            self._write([{"functions": functions, "lines": described}, *lines])

    def _write(self, lines: list[dict[str, Any]]) -> None:
        if not lines:
            return
        with suppress(OSError):  # The host reports a full disk.
            file = os.open(self._file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            try:
                os.write(file, "".join(json.dumps(line) + "\n" for line in lines).encode())
            finally:
                os.close(file)

    def _on_signal(self, _: int, frame: FrameType | None) -> None:
        # The timer does not repeat by itself, so a system call is interrupted only once. Each
        # signal makes an overlay begin its copy of a file anew, and a large one would never open.
        self._set_timer()
        if not (frame and self._running):
            return
        # A signal that waited out a native call is handled as the next function starts.
        if frame.f_lineno == frame.f_code.co_firstlineno:
            frame = frame.f_back or frame
        try:
            now = time.thread_time()
            seconds, self._cpu_seconds = now - self._cpu_seconds, now
            torch = sys.modules.get("torch._C")
            self._has_no_grad = not getattr(torch, "is_grad_enabled", lambda: True)()
            self._add_to_main(whole_stack(frame, self._root), seconds, _within(frame), False)
        except (OSError, RecursionError):
            pass  # It would be raised in the job's own code.

    def _add_to_main(
        self, stack: list[Position], seconds: float, within: str | None, is_blocked: bool
    ) -> None:
        grown = self._growth() if _has_own_frame(stack) else 0
        self._samples.append(
            _Sample(stack, seconds, within, False, is_blocked, self._has_no_grad, grown)
        )

    def _growth(self) -> int:
        """What its memory has gained since it was last seen in the project's code.

        A rank frees much of what it takes, and at other lines, so only a new peak counts there.
        """
        before, now = self._anonymous_bytes, _anonymous_bytes()
        self._anonymous_bytes = now if self._is_child else max(before, now)
        return self._anonymous_bytes - before

    def _watch(self, cpu_clock: int) -> None:
        _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        period = _THREAD_PERIODS * self.period
        then = flushed = time.perf_counter()
        cpu_then, off_cpu = time.clock_gettime(cpu_clock), 0.0
        queued_then, queued = _queued_seconds(self._main_id), 0.0
        never = _thread.allocate_lock()
        never.acquire()
        while not self.is_over:
            never.acquire(timeout=period)  # The host would take a sleep for one of the job's.
            now, cpu_now = time.perf_counter(), time.clock_gettime(cpu_clock)
            queued_now = _queued_seconds(self._main_id)
            # A long gap is a pause between turns, which is no time of the job's.
            if self._running and now - then < 3 * period:
                # A wait for the core belongs to a line that computes, and not to one that sleeps.
                for_core = queued_now - queued_then
                blocked = now - then - (cpu_now - cpu_then) - for_core
                off_cpu = min(max(0.0, off_cpu + blocked), 4 * period)
                queued = min(queued + for_core, 4 * period)
                if _is_runnable(self._main_id):
                    queued = self._sample_threads(now - then, queued, is_blocked=False)
                else:
                    off_cpu = self._sample_threads(now - then, off_cpu, is_blocked=True)
            then, cpu_then, queued_then = now, cpu_now, queued_now
            if now - flushed > _FLUSH_SECONDS:
                self.flush()
                flushed = now

    def _sample_threads(self, seconds: float, off_cpu: float, *, is_blocked: bool) -> float:
        """Return the main thread's time off the CPU that no line has been given yet."""
        frames = sys._current_frames()
        del frames[_thread.get_ident()]
        main = frames.pop(self._main, None)
        hook: list[Position] = []
        for ident, frame in frames.items():
            stack = [] if _within(frame) == "wait" else whole_stack(frame, self._root)
            if not _has_own_frame(stack):
                continue
            if _is_python_thread(ident):
                self._samples.append(_Sample(stack, seconds, in_thread=True))
            else:
                hook = stack  # On a GPU, autograd's own thread runs the hooks.
        if main is None or off_cpu < self.period / 2:
            return off_cpu
        within = None if hook else _within(main)
        self._add_to_main(whole_stack(main, self._root) + hook, off_cpu, within, is_blocked)
        return 0.0


def _has_own_frame(stack: list[Position]) -> bool:
    return not all(library_path(code.co_filename) for code, _ in stack)


def _timer(thread_id: int, period: float) -> Callable[[], object]:
    """Return a function that has a thread signalled once, after this much more of its CPU time.

    It is not `setitimer`, which is the script's to use, and whose timers outlive an exec.
    """
    library, timer = ctypes.PyDLL("librt.so.1"), ctypes.c_void_p()
    event = struct.pack("Piii", 0, _SIGNAL, _SIGEV_THREAD_ID, thread_id).ljust(64, b"\0")
    if library.timer_create(_CLOCK_THREAD_CPUTIME_ID, event, ctypes.byref(timer)):
        return lambda: None
    once = struct.pack("4l", 0, 0, 0, round(period * 1e9))
    return partial(library.timer_settime, timer, 0, once, None)


def _read(path: str) -> bytes:
    file = os.open(path, os.O_RDONLY)
    try:
        return os.read(file, 1024)
    finally:
        os.close(file)


def _anonymous_bytes() -> int:
    _, resident, shared, *_ = _read("/proc/self/statm").split()
    return (int(resident) - int(shared)) * os.sysconf("SC_PAGE_SIZE")


def _queued_seconds(thread_id: int) -> float:
    """How long a thread has waited for a core."""
    with suppress(OSError):
        return int(_read(f"/proc/self/task/{thread_id}/schedstat").split()[1]) / 1e9
    return 0.0


def _is_runnable(thread_id: int) -> bool:
    with suppress(OSError):
        return _read(f"/proc/self/task/{thread_id}/stat").rpartition(b") ")[2][:1] == b"R"
    return True


def _within(frame: FrameType) -> str | None:
    return _activity(frame.f_code.co_filename)


@cache
def _activity(file: str) -> str | None:
    if file.endswith(_WAITING_FILES):
        return "wait"
    if file.endswith("/torch/autograd/graph.py"):
        return "backward"
    return "collective" if "/torch/distributed/" in file or "/torch/nn/parallel/" in file else None


def _is_python_thread(ident: int) -> bool:
    threads = getattr(sys.modules.get("threading"), "_active", {})
    return ident in threads and not threads[ident].name.startswith("Dummy")
