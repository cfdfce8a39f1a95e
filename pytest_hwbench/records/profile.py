"""Where a launch's time and memory went."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from pytest_hwbench.records.base import Amount, Record
from pytest_hwbench.worker.protocol import Within

Phase = Literal["input", "forward", "backward", "optimizer", "communication"]
JobPhase = Literal[Phase, "evaluation", "checkpoints", "no_grad", "other"]


class Operator(Record):
    """One operator's own time and calls per step, in one phase."""

    phase: Phase
    name: str
    seconds: Amount
    calls: Amount


class Rank(Record):
    """One rank of a profiled launch."""

    host: str
    own_seconds: Amount
    """A step, less the wait for other ranks."""


class Line(Record):
    """A line of the project's own code, or of a library."""

    file: str
    """From the top of the repository, or from the folder that a library is installed in."""
    line: PositiveInt
    function: str
    text: str = ""
    span: tuple[int, int]
    """The function's first and last lines."""

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}"
        return place if self.function == "<module>" else f"{place} in {self.function}"


class Stack(Record):
    """The time that was sampled in one stack of the project's own frames, outermost first."""

    frames: list[Line]
    seconds: Amount
    within: Within | None = None
    background: bool = False
    """Whether it ran beside the main thread, as a data loader's worker does."""
    grown_bytes: int = 0
    """The memory that such a worker gained there, or by which a rank's peak rose there."""


class LibraryCall(Record):
    """The time that was sampled in one function of a library, with all that it called."""

    file: str
    function: str
    line: PositiveInt
    """Its costliest."""
    span: tuple[int, int]
    digest: int
    """Of its bytecode, to tell whether another release has edited it."""
    depth: Amount
    seconds: Amount
    inner_seconds: Amount
    """The part in which it had called no code of the project's."""
    leaves: dict[str, Amount]
    """Its seconds by the package of the innermost frame. The project's own has no name."""
    caller: tuple[str, int] | None = None
    """The project's file and line that led there."""


class LibraryTimes(Record):
    """The costliest functions of libraries in some samples."""

    calls: list[LibraryCall] = Field(default_factory=list)
    leaves: dict[str, Amount] = Field(default_factory=dict)
    """Of all those samples."""


class LineProfile(Record):
    """What one line's operators took per step, and the memory of the tensors that it made."""

    source: Line
    seconds: Amount
    backward_seconds: Amount
    operators: dict[str, Amount]
    modules: dict[str, Amount]
    held_bytes: NonNegativeInt
    """As the backward pass starts."""
    kept_bytes: NonNegativeInt
    """Per step, of what was still alive after the last one."""


class Site(Record):
    """What one operator did per step, at one line and in like modules."""

    operator: str
    module: str
    """Its name or, for several, their pattern, such as `blocks.*.mlp`."""
    source: Line | None
    backward: bool
    precision: str | None = None
    """That of its arithmetic: `fp8`, `half`, `tf32`, `fp32` or `fp64`."""
    uploads: bool = False
    """Whether it copies from the host to the device."""
    calls: Amount
    counts: dict[str, Amount]
    """By metric, where not zero. For the peak, these are its tensors' bytes at that moment."""


class Kernel(Record):
    """Like kernels, as a prediction of time needs them. Only the calls are per step."""

    kind: str
    precision: str = ""
    shape: list[NonNegativeInt] = Field(default_factory=list)
    """A product's batch, m, n and k; attention's heads, queries, keys and width; or some ranks."""
    calls: Amount = 1
    flops: NonNegativeInt = 0
    bytes: NonNegativeInt


class Counts(Record):
    """One rank's work per step, in all and by where it was done."""

    totals: dict[str, Amount]
    sites: list[Site]
    kernels: list[Kernel] = Field(default_factory=list)
    not_counted: list[str] = Field(default_factory=list)
    """The operators whose arithmetic has no rule, and is not in the FLOPs."""


class Recompilation(Record):
    """A function that torch.compile compiled again, and the guard that failed."""

    step: NonNegativeInt
    function: str
    source: Line | None
    reason: str
    seconds: Amount


class JobProfile(Record):
    """The stacks of a watched job, on the rank that waited least for the others."""

    start_up: list[Stack]
    steps: list[Stack]
    """From the end of the start-up to the script's last line."""
    ending: list[Stack] = Field(default_factory=list)
    """Of Python's exit, and of any later process."""
    libraries: dict[str, LibraryTimes] = Field(default_factory=dict)
    """For each of those three parts."""
    phases: dict[JobPhase, Amount] = Field(default_factory=dict)
    """The main thread's seconds after the start-up."""
    step_count: NonNegativeInt = 0
    rank: NonNegativeInt = 0
    host: str
    others_wait_seconds: Amount = 0
    """How much longer than that rank the others were in collectives and backward passes."""


class Profile(Record):
    """Where the slowest rank's time went, a step, in a launch that was not timed."""

    phases: dict[Phase, Amount]
    operators: list[Operator]
    """The costliest, by their own time: on a GPU, that of their kernels."""
    host_syncs: Amount
    graph_breaks: NonNegativeInt
    ranks: list[Rank] = Field(min_length=1)
    first_step: NonNegativeInt | None = None
    """Its place among a watched job's steps, if it is of a later stretch than the timed steps."""
    lines: list[LineProfile] = Field(default_factory=list)
    stacks: list[Stack] = Field(default_factory=list)
    libraries: LibraryTimes = LibraryTimes()
    set_up: list[Stack] = Field(default_factory=list)
    """The lines that took memory before the first step: on a GPU, the card's."""
    counts: Counts | None = None
    """On a GPU. A site has one launch per operator, and the totals have the true number."""

    @property
    def slowest_rank(self) -> int:
        return max(range(len(self.ranks)), key=lambda rank: self.ranks[rank].own_seconds)
