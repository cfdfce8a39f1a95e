"""Reading the stacks that a launch's processes have sampled."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pytest_hwbench.processes.library_calls import Function, Sample, costliest_calls, phases_of
from pytest_hwbench.records.profile import JobPhase, LibraryTimes
from pytest_hwbench.worker.protocol import SourceLine, StackTime

_KEPT_STACKS = 80
_KEPT_BYTES = 2**23
"""A stack that took this much memory is kept, however little time it took."""
_MOST_FRAMES = 16


@dataclass(frozen=True)
class RankSamples:
    """One rank's stacks."""

    stacks: list[StackTime]
    libraries: LibraryTimes
    """With those of the processes that take no steps."""
    phases: dict[JobPhase, float]


@dataclass(frozen=True)
class Samples:
    """The stacks of one stretch of a launch."""

    ranks: list[RankSamples]
    others: list[StackTime]
    """Of the processes that take no steps, such as a loader's workers."""


class _ProcessFile:
    """The file that one process adds to, and how far it has been read."""

    def __init__(self, path: Path) -> None:
        self.is_child = False
        self._path = path
        self._read_bytes = 0
        self._functions: dict[int, Function] = {}
        self._lines: dict[str, SourceLine] = {}

    def take(self) -> list[tuple[StackTime, Sample]]:
        """Each new sample, with only the project's frames and with all of them."""
        with self._path.open("rb") as stream:
            stream.seek(self._read_bytes)
            whole_lines = stream.read().rpartition(b"\n")[0]
        if not whole_lines:
            return []
        self._read_bytes += len(whole_lines) + 1
        found = []
        for fields in map(json.loads, whole_lines.split(b"\n")):
            if "sample" in fields:
                found.append(self._sample(*fields["sample"]))
            elif "functions" in fields:
                self._functions |= {int(k): Function(*x) for k, x in fields["functions"].items()}
                self._lines |= {key: _line(each) for key, each in fields["lines"].items()}
            else:
                self.is_child = fields["is_child"]
        return found

    def _sample(
        self,
        numbers: list[int],
        seconds: float,
        within: Any,
        in_thread: bool,
        is_blocked: bool,
        has_no_grad: bool,
        grown_bytes: int,
    ) -> tuple[StackTime, Sample]:
        frames: list[tuple[Function, int] | SourceLine] = []
        for code, line in zip(numbers[::2], numbers[1::2], strict=True):
            if own := self._lines.get(f"{code} {line}"):
                frames.append(own)
            elif code in self._functions:
                frames.append((self._functions[code], line))
        stack = StackTime(
            frames=[frame for frame in frames if isinstance(frame, SourceLine)][:_MOST_FRAMES],
            seconds=seconds,
            within=within,
            background=in_thread,
            grown_bytes=grown_bytes,
        )
        return stack, Sample(seconds, frames, has_no_grad, is_blocked)


class SampleFiles:
    """The folder in which each process adds to a file."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: dict[int, _ProcessFile] = {}
        folder.mkdir()

    def take(self, rank_pids: Sequence[int]) -> Samples:
        """Those that were written since the last call."""
        for path in self.folder.glob("*.jsonl"):
            self._files.setdefault(int(path.stem), _ProcessFile(path))
        by_pid = {pid: file.take() for pid, file in self._files.items()}
        of_ranks = [by_pid.pop(pid, []) for pid in rank_pids]
        others, beside = [], []
        for pid, found in by_pid.items():
            for stack, sample in found:
                # A launcher has no line of the project's. Neither may a loader's worker.
                if stack.within != "wait" and (stack.frames or sample.phase == "input"):
                    beside.append(sample)
                    # A shell's child is a stage of the job. A Python's child works beside it.
                    is_beside = stack.background or self._files[pid].is_child
                    others += [replace(stack, background=is_beside)] if stack.frames else []
        ranks = [
            RankSamples(
                stacks=merged(stack for stack, _ in found),
                libraries=costliest_calls([x for s, x in found if s.within != "wait"] + beside),
                phases=phases_of(
                    (sample for stack, sample in found if not stack.background),
                    blocks_on_others=len(rank_pids) > 1,
                ),
            )
            for found in of_ranks
        ]
        return Samples(ranks, merged(others))


def _line(fields: dict[str, Any]) -> SourceLine:
    fields["span"] = tuple(fields["span"])
    return SourceLine(**fields)


def merged(stacks: Iterable[StackTime]) -> list[StackTime]:
    """The costliest stacks, each once, and one with no frames for all the others."""
    totals: dict[tuple[Any, ...], StackTime] = {}

    def add(stack: StackTime) -> None:
        key = (*stack.frames, stack.within, stack.background)
        total = totals.setdefault(key, replace(stack, seconds=0, grown_bytes=0))
        total.seconds = round(total.seconds + stack.seconds, 5)
        total.grown_bytes += stack.grown_bytes

    for stack in stacks:
        add(stack)
    costliest_first = sorted(totals, key=lambda key: -totals[key].seconds)
    for key in costliest_first[_KEPT_STACKS:]:
        if key[:-2] and totals[key].grown_bytes < _KEPT_BYTES:
            add(replace(totals.pop(key), frames=[]))
    return list(totals.values())
