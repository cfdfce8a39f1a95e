"""From the libraries' frames in sampled stacks to their functions' times, and to a job's phases."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from pytest_hwbench.records.profile import JobPhase, LibraryCall, LibraryTimes
from pytest_hwbench.worker.protocol import SourceLine

_KEPT_CALLS = 80
_LEAST_SHARE = 0.01
# Patterns for `file:function`. The first that any frame matches gives the phase, since a
# checkpoint may communicate, an evaluation reads batches, and an optimizer may call a closure.
_PHASES: dict[JobPhase, str] = {
    "checkpoints": r"torch/serialization.py:save$|safetensors/.*:save|torch/distributed/checkpoint/"
    r"|[:._](save_checkpoint|save_pretrained|save_model|save_state)$",
    "evaluation": r"\.(evaluate|evaluation_loop)$|/evaluation_loop.py:",
    "input": r"torch/utils/data/|accelerate/data_loader.py:",
    "backward": r"torch/autograd/(__init__|graph).py:(backward|grad|_engine_run_backward)$",
    "communication": r"torch/distributed/distributed_c10d.py:",
    "forward": r"torch/nn/(modules/module.py:Module._call_impl|functional.py:)"
    r"|\.(training_step|compute_loss|closure)$",
    "optimizer": r"torch/(optim/|nn/utils/clip_grad.py|amp/grad_scaler.py)"
    r"|DeepSpeedEngine\.step$|\.zero_grad$",
}
_WITHOUT_GRADIENTS: dict[JobPhase, JobPhase] = {"forward": "evaluation", "other": "no_grad"}
# These are in nearly every stack, and say nothing of it.
_PLUMBING = r"torch/(nn/modules/module|utils/_contextlib|_tensor|_compile|_jit_internal).py$"


@dataclass(frozen=True)
class Function:
    """A library's function, as a worker described it."""

    file: str
    name: str
    first: int
    last: int
    digest: int

    @cached_property
    def phase(self) -> JobPhase | None:
        if self.name == "<module>":  # An import is no part of what its module does.
            return None
        place = f"{self.file}:{self.name}"
        return next((name for name, text in _PHASES.items() if re.search(text, place)), None)

    @cached_property
    def is_plumbing(self) -> bool:
        return bool(re.match(_PLUMBING, self.file))


@dataclass(frozen=True)
class Sample:
    """One sample's whole stack, outermost first."""

    seconds: float
    frames: Sequence[tuple[Function, int] | SourceLine]
    """A library's function and its line, or a line of the project's."""
    has_no_grad: bool
    is_blocked: bool

    @property
    def functions(self) -> list[Function]:
        return [frame[0] for frame in self.frames if isinstance(frame, tuple)]

    @property
    def leaf(self) -> str:
        """The package of its innermost frame, or nothing for the project's own."""
        frame = self.frames[-1] if self.frames else None
        return frame[0].file.partition("/")[0] if isinstance(frame, tuple) else ""

    @property
    def phase(self) -> JobPhase:
        seen = {function.phase for function in self.functions}
        phase = next((name for name in _PHASES if name in seen), None) or "other"
        return _WITHOUT_GRADIENTS.get(phase, phase) if self.has_no_grad else phase


def phases_of(samples: Iterable[Sample], *, blocks_on_others: bool) -> dict[JobPhase, float]:
    """`blocks_on_others` is whether a backward pass that sleeps is waiting for other ranks."""
    seconds: dict[JobPhase, float] = {}
    for sample in samples:
        phase = sample.phase
        if blocks_on_others and sample.is_blocked and phase == "backward":
            phase = "communication"
        seconds[phase] = round(seconds.get(phase, 0) + sample.seconds, 5)
    return seconds


@dataclass
class _Total:
    """One function's samples. Each figure is weighted by their seconds."""

    seconds: float = 0
    inner_seconds: float = 0
    depth: float = 0
    leaves: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    lines: Counter[int] = field(default_factory=Counter)
    callers: Counter[tuple[str, int]] = field(default_factory=Counter)

    def add(self, seconds: float, depth: int, line: int, caller: SourceLine | None) -> None:
        self.seconds += seconds
        self.depth += depth * seconds
        self.lines[line] += round(seconds * 1e6)
        if caller:
            self.callers[caller.file, caller.line] += round(seconds * 1e6)


def costliest_calls(samples: Sequence[Sample]) -> LibraryTimes:
    """Each function's time includes that of all that it called."""
    totals: dict[Function, _Total] = {}
    leaves: defaultdict[str, float] = defaultdict(float)
    for sample in samples:
        leaf = sample.leaf
        leaves[leaf] += sample.seconds
        own = [depth for depth, x in enumerate(sample.frames) if isinstance(x, SourceLine)]
        caller, seen = None, set()
        for depth, frame in enumerate(sample.frames):
            if isinstance(frame, SourceLine):
                caller = frame
            elif not (frame[0].is_plumbing or frame[0] in seen):
                seen.add(frame[0])
                total = totals.setdefault(frame[0], _Total())
                total.add(sample.seconds, depth, frame[1], caller)
                total.leaves[leaf] += sample.seconds
                total.inner_seconds += sample.seconds * (depth > max(own, default=-1))
    least = max(1e-9, _LEAST_SHARE * sum(sample.seconds for sample in samples))
    ranked = sorted(totals.items(), key=lambda pair: -pair[1].seconds)[:_KEPT_CALLS]
    calls = [
        LibraryCall(
            file=function.file,
            function=function.name,
            line=total.lines.most_common(1)[0][0],
            span=(function.first, function.last),
            digest=function.digest,
            depth=round(total.depth / total.seconds, 1),
            seconds=round(total.seconds, 4),
            inner_seconds=round(total.inner_seconds, 4),
            leaves=_rounded(total.leaves),
            caller=total.callers.most_common(1)[0][0] if total.callers else None,
        )
        for function, total in ranked
        if total.seconds >= least
    ]
    return LibraryTimes(calls=calls, leaves=_rounded(leaves))


def _rounded(seconds: dict[str, float]) -> dict[str, float]:
    """Without the packages that have next to none of it."""
    least = _LEAST_SHARE * sum(seconds.values())
    return {name: round(each, 4) for name, each in seconds.items() if each >= least}
