"""Sampling the project's Python stacks, in a rank and in its data loaders' workers.

A timer's signal finds the main thread wherever it runs Python. While that thread is in a long
native call, the signal waits, and a second thread takes the sample. Either one alone would be
biased: the signal toward the next call that is made, and the thread toward torch's operators.
"""

import json
import os
import signal
import sys
import tempfile
import threading
import time
from collections import defaultdict
from dataclasses import asdict
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

from torch.utils.data._utils import worker as loader_worker

from pytest_hwbench.worker.protocol import SAMPLE_SECONDS, SourceLine, StackTime, Within
from pytest_hwbench.worker.source_lines import Position, own_positions, source_line

_FOLDER_VARIABLE = "HWBENCH_SAMPLES"
_MOST_FRAMES = 16
_KEPT_STACKS = 80
_WAITING_FILES = ("/selectors.py", "/threading.py", "/queue.py", "/queues.py", "/connection.py")
_worker_loop = loader_worker._worker_loop

_Key = tuple[tuple[Position, ...], Within | None, bool]


class Sampler:
    """Gives each sample the time since the one before it."""

    def __init__(self, saves_to: Path | None = None) -> None:
        """A loader's worker `saves_to` a file, which its rank reads."""
        self._saves_to = saves_to
        self._seconds: defaultdict[_Key, float] = defaultdict(float)
        self._running = threading.Event()
        self._lock = threading.Lock()
        self._main = threading.get_ident()
        self._last = self._last_cpu = 0.0
        self._folder: Path | None = None
        signal.signal(signal.SIGALRM, self._on_alarm)
        signal.siginterrupt(signal.SIGALRM, False)
        self._thread = threading.Thread(target=self._watch_native_calls, daemon=True)
        self._thread.start()

    @classmethod
    def for_rank(cls) -> "Sampler":
        sampler = cls()
        sampler._folder = Path(tempfile.mkdtemp())
        os.environ[_FOLDER_VARIABLE] = str(sampler._folder)
        loader_worker._worker_loop = _sampled_worker_loop
        return sampler

    def start(self) -> None:
        self._last, self._last_cpu = time.perf_counter(), time.process_time()
        self._running.set()
        signal.setitimer(signal.ITIMER_REAL, SAMPLE_SECONDS)

    def stop(self) -> None:
        self._running.clear()  # First, or a signal that is on its way would set the timer again.
        signal.setitimer(signal.ITIMER_REAL, 0)

    def take(self) -> list[StackTime]:
        """The costliest stacks since the last call, and one with no frames for all the others."""
        with self._lock:
            sampled, self._seconds = self._seconds, defaultdict(float)
        merged: defaultdict[tuple[Any, ...], float] = defaultdict(float)
        for (positions, within, background), seconds in sampled.items():
            merged[tuple(map(source_line, positions)), within, background] += seconds
        for file in list(self._folder.glob("*.jsonl")) if self._folder else ():
            for line in file.rename(file.with_suffix(".read")).read_text().split("\n")[:-1]:
                stack = json.loads(line)
                frames = [SourceLine(**x | {"span": tuple(x["span"])}) for x in stack["frames"]]
                merged[tuple(frames), None, True] += stack["seconds"]
        for key in sorted(merged, key=lambda key: -merged[key])[_KEPT_STACKS:]:
            seconds = merged.pop(key)
            merged[(), key[1], key[2]] += seconds
        return [
            StackTime(frames=[*frames], within=within, background=aside, seconds=round(seconds, 5))
            for (frames, within, aside), seconds in merged.items()
        ]

    def save(self) -> None:
        if self._saves_to:
            working = [stack for stack in self.take() if stack.frames and stack.within != "wait"]
            with self._saves_to.open("a") as file:
                file.write("".join(json.dumps(asdict(stack)) + "\n" for stack in working))

    def _on_alarm(self, _: int, frame: FrameType | None) -> None:
        # The timer does not repeat by itself, so a system call is interrupted only once. Each
        # signal makes an overlay begin its copy of a file anew, and a large one would never open.
        if self._running.is_set():
            signal.setitimer(signal.ITIMER_REAL, SAMPLE_SECONDS)
        self._sample(_before_entry(frame))

    def _watch_native_calls(self) -> None:
        saved = time.perf_counter()
        while self._running.wait():
            time.sleep(SAMPLE_SECONDS / 2)
            now = time.perf_counter()
            if now - self._last > 1.1 * SAMPLE_SECONDS:
                self._sample(sys._current_frames().get(self._main))
            if now - saved > 0.1:
                self.save()
                saved = now

    def _sample(self, frame: FrameType | None) -> None:
        if not (frame and self._running.is_set() and self._lock.acquire(blocking=False)):
            return
        try:
            now, cpu = time.perf_counter(), time.process_time()
            # A long gap in which the process did not run is a pause between turns.
            seconds = min(now - self._last, max(cpu - self._last_cpu, 4 * SAMPLE_SECONDS))
            self._last, self._last_cpu = now, cpu
            positions, within = _positions(frame), _within(frame)
            for ident, other in sys._current_frames().items() if within else ():
                if ident in (self._main, self._thread.ident) or not (own := _positions(other)):
                    continue
                if within == "backward" and not _is_python_thread(ident):
                    # On a GPU, autograd's own thread runs the hooks.
                    positions, within = positions + own, None
                elif _within(other) != "wait":
                    self._seconds[own, None, True] += seconds
            self._seconds[positions, within, False] += seconds
        finally:
            self._lock.release()


def _sampled_worker_loop(*arguments: Any, **keywords: Any) -> None:
    sampler = Sampler(Path(os.environ[_FOLDER_VARIABLE], f"{os.getpid()}.jsonl"))
    sampler.start()
    try:
        _worker_loop(*arguments, **keywords)
    finally:
        sampler.stop()
        sampler.save()


def _before_entry(frame: FrameType | None) -> FrameType | None:
    """A signal that waited out a native call is handled as the next function starts."""
    return frame.f_back if frame and frame.f_lineno == frame.f_code.co_firstlineno else frame


def _positions(frame: FrameType) -> tuple[Position, ...]:
    """Outermost first. A forked worker's stack goes on into its parent's, which is left out."""
    inward = list(own_positions(frame, until=_sampled_worker_loop.__code__))[::-1]
    return tuple(inward[:_MOST_FRAMES])


def _within(frame: FrameType) -> Within | None:
    return _activity(frame.f_code.co_filename)


@cache
def _activity(file: str) -> Within | None:
    if file.endswith(_WAITING_FILES):
        return "wait"
    if file.endswith("/torch/autograd/graph.py"):
        return "backward"
    return "collective" if "/torch/distributed/" in file or "/torch/nn/parallel/" in file else None


def _is_python_thread(ident: int) -> bool:
    threads = threading._active  # type: ignore[attr-defined]
    return ident in threads and not threads[ident].name.startswith("Dummy")
