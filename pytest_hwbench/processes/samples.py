"""Reading the stacks that a launch's processes have sampled."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pytest_hwbench.worker.protocol import SourceLine, StackTime

_KEPT_STACKS = 80


@dataclass(frozen=True)
class Samples:
    """The stacks of one stretch of a launch."""

    ranks: list[list[StackTime]]
    others: list[StackTime]
    """Of the processes that take no steps, such as a loader's workers."""


class SampleFiles:
    """The folder in which each process adds to a file, and how far each has been read."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._read_bytes: defaultdict[Path, int] = defaultdict(int)
        self._children: set[Path] = set()
        folder.mkdir()

    def take(self, rank_pids: Sequence[int]) -> Samples:
        """Those that were written since the last call."""
        by_pid = {int(file.stem): self._new_stacks(file) for file in self.folder.glob("*.jsonl")}
        ranks = [merged(by_pid.pop(pid, [])) for pid in rank_pids]
        others = []
        for pid, stacks in by_pid.items():
            # What a shell starts is a stage of the job. What a Python starts works beside it.
            is_beside = self.folder / f"{pid}.jsonl" in self._children
            for stack in stacks:
                if stack.frames and stack.within != "wait":
                    others.append(replace(stack, background=stack.background or is_beside))
        return Samples(ranks, merged(others))

    def _new_stacks(self, file: Path) -> list[StackTime]:
        with file.open("rb") as stream:
            stream.seek(self._read_bytes[file])
            whole_lines = stream.read().rpartition(b"\n")[0]
        if not whole_lines:
            return []
        self._read_bytes[file] += len(whole_lines) + 1
        stacks = []
        for fields in map(json.loads, whole_lines.split(b"\n")):
            if "frames" in fields:
                stacks.append(StackTime(**fields | {"frames": list(map(_line, fields["frames"]))}))
            elif fields["is_child"]:
                self._children.add(file)
        return stacks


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
        add(replace(totals.pop(key), frames=[]))
    return list(totals.values())
