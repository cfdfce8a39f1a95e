"""Reading the few fields that we need of torch.profiler's Chrome traces."""

import gzip
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from msgspec import Struct

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.worker.device_timeline import Span, Work

MAX_TRACE_BYTES = 2 * 2**30
_SUFFIXES = (".json", ".json.gz")
# Releases before torch 1.12 had the second spellings.
_ON_DEVICE = {"kernel", "gpu_memcpy", "gpu_memset", "Kernel", "Memcpy", "Memset"}
_DRIVER_CALLS = {"cuda_runtime", "cuda_driver", "Runtime"}
_READING = ("enumerate(DataLoader)", "hwbench::input")


class _Arguments(Struct, gc=False):
    correlation: int | None = None


class _Event(Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    ts: float = 0
    dur: float = 0
    pid: int | str = 0
    tid: int | str = 0
    args: _Arguments | None = None


class _Distributed(Struct):
    rank: int | None = None


class _Trace(Struct, rename="camel"):
    trace_events: list[_Event]
    distributed_info: _Distributed | None = None


@dataclass
class Events:
    """One rank's trace. Times are in microseconds."""

    rank: int | None
    on_gpu: bool = False
    steps: list[Span] = field(default_factory=list)
    """As the host took them."""
    work: list[Work] = field(default_factory=list)
    reading: list[Span] = field(default_factory=list)
    syncs: list[Span] = field(default_factory=list)


def trace_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if files := sorted(each for each in path.iterdir() if each.name.endswith(_SUFFIXES)):
        return files
    raise HwbenchError(f"{path} has no .json or .json.gz file")


def read_events(path: Path) -> Events:
    trace = _decoded(path)
    events = Events(trace.distributed_info.rank if trace.distributed_info else None)
    launches: dict[int | None, float] = {}
    by_device: dict[int | str, list[_Event]] = {}
    operators, updates = [], []
    for event in trace.trace_events:
        if event.ph != "X" or event.cat == "gpu_user_annotation":
            continue
        name, span = event.name, (event.ts, event.ts + event.dur)
        if event.cat in _ON_DEVICE:
            by_device.setdefault(event.pid, []).append(event)
        elif event.cat in _DRIVER_CALLS:
            launches[event.args.correlation if event.args else None] = event.ts
            if name.endswith("Synchronize"):
                events.syncs.append(span)
        elif name.startswith(("aten::", "gloo:")):
            operators.append(event)
        elif name.startswith("ProfilerStep"):
            events.steps.append(span)
        elif name.startswith(_READING):
            events.reading.append(span)
        elif name.startswith("Optimizer.step#"):
            updates.append(event)
    launches.pop(None, None)
    events.on_gpu = bool(by_device)
    events.work = [
        Work(x.ts, x.ts + x.dur, x.name, launches.get(x.args.correlation if x.args else None))
        for x in max(by_device.values(), key=len, default=[])
    ] or _outermost(operators)
    events.steps = sorted(events.steps) or _between_updates(updates)
    if not events.work:
        raise HwbenchError(f"{path} has no kernel and no operator, so it is not torch.profiler's")
    if not events.steps:
        raise HwbenchError(
            f"{path} shows no step. Give the profiler a schedule and call its `step()`, or "
            "record at least two steps of an optimizer"
        )
    return events


def _decoded(path: Path) -> _Trace:
    opener = gzip.open if path.suffix == ".gz" else open
    too_large = (
        f"{path} is larger than the limit of {MAX_TRACE_BYTES >> 30} GiB: record fewer steps"
    )
    try:
        if path.stat().st_size > MAX_TRACE_BYTES:
            raise HwbenchError(too_large)
        # Kernels' names are sometimes not UTF-8.
        with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            text = file.read(MAX_TRACE_BYTES + 1)
        if len(text) > MAX_TRACE_BYTES:
            raise HwbenchError(too_large)
        return msgspec.json.decode(text, type=_Trace, strict=False)
    except (EOFError, zlib.error) as error:
        raise HwbenchError(f"{path} is cut off or damaged: {error}") from None
    except OSError as error:
        raise HwbenchError(f"can't read {path}: {error.strerror or error}") from None
    except (msgspec.ValidationError, RecursionError) as error:
        raise HwbenchError(f"{path} is not a trace of torch.profiler's: {error}") from None
    except msgspec.DecodeError as error:
        fault = "cut off" if "truncated" in str(error) else "not JSON"
        raise HwbenchError(f"{path} is {fault}: {error}") from None


def _outermost(operators: list[_Event]) -> list[Work]:
    """With no GPU, the operators that no other one called stand for kernels."""
    found = []
    ends: dict[int | str, float] = {}
    for event in sorted(operators, key=lambda event: (event.ts, -event.dur)):
        if event.ts >= ends.get(event.tid, 0):
            ends[event.tid] = event.ts + event.dur
            found.append(Work(event.ts, event.ts + event.dur, event.name, event.ts))
    return found


def _between_updates(updates: list[_Event]) -> list[Span]:
    """A trace with no schedule, such as our own, still shows its first optimizer's steps."""
    first = min(updates, key=lambda event: event.ts, default=None)
    ends = sorted(x.ts + x.dur for x in updates if first and x.name == first.name)
    return list(zip(ends, ends[1:], strict=False))  # noqa: RUF007
