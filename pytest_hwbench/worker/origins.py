"""Tying operators and tensors to the line and the module that they come from."""

import sys
import tracemalloc
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode, _get_current_function_mode
from torch.profiler import record_function

from pytest_hwbench.worker.batches import named_tensors
from pytest_hwbench.worker.frames import outward, own_path, own_positions
from pytest_hwbench.worker.protocol import LineUse, SourceLine
from pytest_hwbench.worker.source_lines import ModuleNames, line_at, source_line

_LABEL = "hwbench::origin::"
_BACKWARD = "autograd::engine::evaluate_function"
_KEPT_LINES = 20
_KEPT_NAMES = 6
_TRACED_FRAMES = 8


class Origins(TorchFunctionMode):
    """Labels each call into torch for the profiler, and follows the storage of its result.

    A turn can end inside a call that it has passed on. It then can't be left, and only rests.
    """

    def __init__(self) -> None:
        super().__init__()
        self._over = False
        self._numbers: dict[tuple[SourceLine, str], int] = {}
        self._module_names = ModuleNames()
        self._storages: dict[StorageWeakRef, tuple[SourceLine, int]] = {}
        self._held: list[Counter[SourceLine]] = []
        """As each backward pass started."""
        self._objects: Counter[SourceLine] = Counter()
        self._object_counts: Counter[SourceLine] = Counter()

    def begin(self) -> None:
        self.__enter__()  # type: ignore[no-untyped-call]
        tracemalloc.start(_TRACED_FRAMES)

    def end(self) -> None:
        """Note which lines made the Python and NumPy objects that are still alive."""
        self._over = True
        if _get_current_function_mode() is self:
            self.__exit__(None, None, None)
        snapshot = tracemalloc.take_snapshot()
        tracemalloc.stop()
        for each in snapshot.statistics("traceback"):
            frames = [(own_path(x.filename), x) for x in reversed(each.traceback)]
            # What this class keeps for itself is no line's doing.
            if any(frame.filename == __file__ for _, frame in frames):
                continue
            if own := next((frame for file, frame in frames if file), None):
                self._objects[line_at(own.filename, own.lineno)] += each.size
                self._object_counts[line_at(own.filename, own.lineno)] += each.count

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        position = None if self._over else next(iter(own_positions(sys._getframe(1))), None)
        if function is torch.Tensor.backward and not self._over:
            self._held.append(self._alive())
        elif position:
            source = source_line(position)
            module = self._module_names.of(outward(sys._getframe(1)))
            number = self._numbers.setdefault((source, module), len(self._numbers))
            with record_function(f"{_LABEL}{number}"):
                result = function(*arguments, **keywords)
            self._follow(result, (arguments, keywords), source)
            return result
        return function(*arguments, **keywords)

    def _follow(self, result: Any, inputs: Any, source: SourceLine) -> None:
        """A storage belongs to the last line that gave a tensor of it, as `.detach()` does."""
        for storage, size in _storages(result):
            if storage in self._storages or storage not in dict(_storages(inputs)):
                self._storages[storage] = source, size

    def _alive(self) -> Counter[SourceLine]:
        self._storages = {ref: x for ref, x in self._storages.items() if not ref.expired()}
        alive: Counter[SourceLine] = Counter()
        for source, size in self._storages.values():
            alive[source] += size
        return alive

    def _kept(self, steps: int) -> Counter[SourceLine]:
        """What piled up over the steps. A line that replaces its last result keeps nothing."""
        kept = self._alive()
        if later := self._held[len(self._held) // 2 :][1:]:
            grown = later[-1] - self._held[len(self._held) // 2]
            kept &= Counter({x: size * len(self._held) // len(later) for x, size in grown.items()})
        for source, size in self._objects.items():
            kept[source] += size * (2 * self._object_counts[source] >= steps)
        return kept

    def finish(self, events: list[Any], steps: int, *, on_gpu: bool) -> list[LineUse]:
        """`events` are the host's, from a profile that ran all the while."""
        uses: dict[SourceLine, LineUse] = {}

        def use(source: SourceLine) -> LineUse:
            blank = LineUse(source=source, operators=defaultdict(float), modules=defaultdict(float))
            return uses.setdefault(source, blank)

        origins = list(self._numbers)
        for event, number, in_backward in _traced(events):
            spent = event.self_device_time_total if on_gpu else event.self_cpu_time_total
            seconds, (source, module) = max(0, spent) / steps / 1e6, origins[number]
            line = use(source)
            line.seconds += seconds
            line.backward_seconds += seconds * in_backward
            line.operators[event.name] += seconds
            line.modules[module] += seconds
        for source, size in max(self._held, key=Counter.total, default=Counter()).items():
            use(source).held_bytes = size
        for source, size in self._kept(steps).items():
            use(source).kept_bytes = size // steps
        kept = {
            line.source: line
            for field in ("seconds", "held_bytes", "kept_bytes")
            for line in sorted(uses.values(), key=lambda x: -getattr(x, field))[:_KEPT_LINES]
            if getattr(line, field)
        }
        for line in kept.values():
            line.seconds, line.backward_seconds = (
                round(x, 8) for x in (line.seconds, line.backward_seconds)
            )
            line.operators, line.modules = _costliest(line.operators), _costliest(line.modules)
        return list(kept.values())


def _traced(events: list[Any]) -> Iterator[tuple[Any, int, bool]]:
    """Each operator with its label's number, and whether it ran in the backward pass.

    Autograd gives a backward node the sequence number of the operator that made it.
    """
    labels = sorted(
        (x.time_range.start, x.time_range.end, int(x.name.removeprefix(_LABEL)))
        for x in events
        if x.name.startswith(_LABEL)
    )
    by_sequence: dict[int, int] = {}
    for event in sorted(events, key=lambda event: event.time_range.start):
        if event.is_user_annotation or event.name.startswith(("gloo:", "autograd::")):
            continue
        node = event
        while node and not node.name.startswith(_BACKWARD):
            node = node.cpu_parent
        if node and node.sequence_nr in by_sequence:
            yield event, by_sequence[node.sequence_nr], True
        elif not node and (index := bisect_right(labels, (event.time_range.start, 1e300))):
            _, end, number = labels[index - 1]
            if event.time_range.start <= end:
                if event.sequence_nr >= 0:
                    by_sequence[event.sequence_nr] = number
                yield event, number, False


def _storages(value: Any) -> Iterator[tuple[StorageWeakRef, int]]:
    for _, tensor in named_tensors(value):
        with suppress(RuntimeError, NotImplementedError):  # A sparse tensor has no one storage.
            storage = tensor.untyped_storage()
            yield StorageWeakRef(storage), storage.nbytes()


def _costliest(seconds: dict[str, float]) -> dict[str, float]:
    return {name: round(x, 8) for name, x in Counter(seconds).most_common(_KEPT_NAMES) if name}
