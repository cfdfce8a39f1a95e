"""What the host and the workers say to each other: JSON, one message per line.

A rank is sent a `Job` and then `Order`s, and answers with the other messages. Workers may lack a
schema library, so these are plain dataclasses, and the host checks what it receives.
"""

import json
import socket
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from pytest_hwbench.case import Case, Operation
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.layout import Layout, Shape
from pytest_hwbench.precisions import Precision
from pytest_hwbench.recording import Recorded
from pytest_hwbench.worker.private.view import View

VERSION = 3
"""A ref that has its own pytest-hwbench must have the same, since its workers are its own."""
MAX_JOB_BYTES = 64 * 1024
SIMULATED_GPUS = "HWBENCH_SIMULATED_GPUS"
"""The variable that is set in every process whose GPUs are simulated."""
TORCH_ONLY = "--torch-only"
"""Tells a fork server to preload nothing else. One that needs this answers with it."""
SAMPLE_SECONDS = 0.002

Within = Literal["wait", "backward", "collective"]
"""What a library was doing for the innermost line. A `wait` is for a thread or a process."""


@dataclass(frozen=True, kw_only=True)
class Factory:
    """Where to find a module-level function or, with no name, a script."""

    module: str
    """For a script, `__main__` or the name that `python -m` would be given."""
    name: str
    file: str

    @property
    def import_folder(self) -> Path:
        """The folder that a script's own imports start from."""
        file = Path(self.file)
        in_package = file.name == "__main__.py" and self.module != "__main__"
        return file.parents[self.module.removesuffix(".__main__").count(".") + in_package]


@dataclass(frozen=True)
class Script:
    """An unmodified training script, with its arguments."""

    source: Factory
    arguments: list[str]


@dataclass(frozen=True)
class Check:
    """An operation that `hwbench health` times in every round."""

    operation: Operation
    precision: Precision = "fp32"
    calls: int | None = None
    """Per round. With None, a rank takes as many as fill a moment, so it must not communicate."""
    launches: int | None = None
    """Those of one call, if they are what the check counts."""


@dataclass(frozen=True)
class Checks:
    """A round of checks. Each records its speed under its name."""

    checks: dict[str, Check]


@dataclass(frozen=True, kw_only=True)
class Job:
    """One launch's work: a factory's task, a script or, with neither, the machine probes."""

    case: Case
    factory: Factory | None
    arguments: dict[str, Any] = field(default_factory=dict)
    script_arguments: list[str] | None = None
    threads: int = 1
    devices: tuple[str, ...] = ()
    """This node's GPU UUIDs or Neuron cores, or `threads` CPU core numbers for each rank."""
    host_cores: tuple[int, ...] = ()
    """The CPU cores that go with the accelerators: as many for each, in the devices' order."""
    node: int = 0
    rendezvous: str | None = None
    """`host:port` of the first of several nodes."""
    epochs: float | None = None
    added_work: int = 0
    """Matrix products added to each step, by `hwbench calibrate`."""
    compile_only: bool = False
    """Whether the steps' outputs may be fake."""
    scored: bool = True
    """Whether an evaluation works out its metrics."""
    rank_variables: bool = True
    """Whether a world of one rank gets torchrun's variables."""
    watched: bool = False
    """Whether it starts cold, and a script may run to its end."""
    sampled: bool = False
    """Whether Python's stacks are sampled during set-up, and in the turns that ask for it."""
    counted: bool = False
    """Whether its work is counted and never timed. A GPU is then a simulated one."""
    other_values: bool = False
    """Whether a counted job gets a second set of stand-ins for the values that it reads."""
    folder: str = ""
    """For its temporary files. This and the next two are set on the node that runs it."""
    view: View | None = None
    held_back_folder: str | None = None

    @property
    def simulated(self) -> bool:
        """Whether it is counted on a simulated card, where rank 0 runs alone."""
        return self.counted and self.case.traits.can_be_simulated

    @property
    def local_ranks(self) -> int:
        """How many ranks run on this node."""
        return 1 if self.simulated else self.case.local_world_size

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> "Job":
        fields = json.loads(text)
        case = fields["case"]
        case["layout"] = Layout(**case["layout"])
        case["shape"] = case["shape"] and Shape(**case["shape"])
        fields["case"] = Case(**case)
        fields["factory"] = fields["factory"] and Factory(**fields["factory"])
        for name in ("devices", "host_cores"):
            fields[name] = tuple(fields[name])
        fields["view"] = fields["view"] and View.from_fields(fields["view"])
        return cls(**fields)


@dataclass(frozen=True, kw_only=True)
class Order:
    """A request for one turn of steps."""

    steps: int
    """With 0, a rank only idles for a moment."""
    watch_queue: bool = False
    """Whether to measure `host_share`, which slows the host a little."""
    watch: bool = False
    """Whether to record the model's inputs. A timed turn never does."""
    profile: bool = False
    trace: str | None = None
    """The start of the path that a profiled rank saves its trace under."""
    origins: bool = False
    """Whether a profiled turn ties operators and tensors to the lines that they come from."""
    sample: bool = False
    report: bool = False
    """With no steps, whether to answer at once with the stacks sampled since the last report."""
    count: bool = False
    """Whether to count the turn's work."""
    shared: bool = False
    """Whether the other side runs on the same core meanwhile."""

    def to_json(self) -> str:
        return json.dumps(vars(self))


@dataclass(kw_only=True)
class Started:
    """The first message of a keeper or a rank."""

    kind: Literal["started"] = "started"
    pid: int


@dataclass(kw_only=True)
class Alive:
    """A long set-up is making progress."""

    kind: Literal["alive"] = "alive"


@dataclass(kw_only=True)
class Compiling:
    """A compilation began or ended."""

    kind: Literal["compiling"] = "compiling"
    active: bool


@dataclass(kw_only=True)
class Failed:
    """A rank raised an error."""

    kind: Literal["error"] = "error"
    message: str
    crowded: bool
    """Whether the device had no room for it."""
    script_steps: int | None = None
    """If a script ended too early, how many steps it had."""
    refused: bool = False
    """Whether it was a write that could not be kept private."""


@dataclass(kw_only=True)
class Exited:
    """A keeper's word that one of its ranks is gone."""

    kind: Literal["exited"] = "exited"
    rank: int
    code: int | None


@dataclass(kw_only=True)
class StepSize:
    """What a task knows of a step's size before it takes one."""

    parameters: int = 0
    trainable_parameters: int = 0
    input_shapes: dict[str, list[int]] = field(default_factory=dict)
    declared_flops: float | None = None
    declared_bytes: float | None = None


@dataclass(kw_only=True)
class Facts:
    """Fields of the measurement that only the task knows."""

    task: str = "train"
    epoch_samples: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    recipe: str | None = None
    notes: list[str] = field(default_factory=list)
    samples_declared: bool = False
    samples_from_model: bool = False


@dataclass(kw_only=True)
class StartUp:
    """What a rank spent before its first turn."""

    torch_seconds: float
    """The CPU time that its fork server took to start Python and import torch."""
    seconds: float
    steps: int


@dataclass(kw_only=True)
class Ready:
    """A rank's set-up is over."""

    kind: Literal["ready"] = "ready"
    work: StepSize = field(default_factory=StepSize)
    facts: Facts = field(default_factory=Facts)
    batches_in_flight: int = 0
    stack: dict[str, str] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    ignores: list[Literal["scale", "data"]] = field(default_factory=list)
    """The fields of its case that the benchmark never read."""
    start_up: StartUp | None = None
    """The probes have none."""


@dataclass(frozen=True, kw_only=True)
class SourceLine:
    """A line of the project's own code."""

    file: str
    """From the top of the repository, if it is inside."""
    line: int
    function: str
    text: str
    span: tuple[int, int]
    """The function's first and last lines."""


@dataclass(kw_only=True)
class StackTime:
    """The time that was sampled in one stack of the project's own frames, outermost first."""

    frames: list[SourceLine]
    seconds: float
    within: Within | None
    background: bool


@dataclass(kw_only=True)
class LineUse:
    """What one line's operators took per step, and the memory of the tensors that it made."""

    source: SourceLine
    seconds: float = 0.0
    operators: dict[str, float] = field(default_factory=dict)
    modules: dict[str, float] = field(default_factory=dict)
    backward_seconds: float = 0.0
    held_bytes: int = 0
    kept_bytes: int = 0


@dataclass(kw_only=True)
class Recompiled:
    """A function that torch.compile compiled again."""

    step: int
    function: str
    source: SourceLine | None
    reason: str
    seconds: float


@dataclass(kw_only=True)
class OperatorTime:
    """One operator's own time and calls per step, in one phase."""

    phase: str
    name: str
    seconds: float
    calls: float


@dataclass(kw_only=True)
class RankProfile:
    """Where one rank's time went, per step."""

    phases: dict[str, float]
    operators: list[OperatorTime]
    host_syncs: float
    graph_breaks: int
    lines: list[LineUse] = field(default_factory=list)
    kernel_launches: float | None = None


@dataclass(kw_only=True)
class SiteWork:
    """What one operator did per step, at one line and in like modules."""

    operator: str
    module: str
    """Its name or, for several, their pattern, such as `blocks.*.mlp`."""
    source: SourceLine | None
    backward: bool
    half: bool
    """Whether its arithmetic is in 16 bits or fewer."""
    calls: float
    counts: dict[str, float]
    """By metric, where not zero. For the peak, these are its tensors' bytes at that moment."""


@dataclass(kw_only=True)
class RankCounts:
    """One rank's work per step."""

    totals: dict[str, float]
    sites: list[SiteWork]
    activation_bytes: int
    """The most memory at any moment that grows with the batch."""
    bytes_beside_activations: int
    unknown_reads: list[str]
    """The places that read a number which the simulated card did not compute."""
    notes: list[str]


@dataclass(kw_only=True)
class Turn:
    """One rank's account of a turn. The first seven lists have one entry per step."""

    kind: Literal["turn"] = "turn"
    ends: list[float] = field(default_factory=list)
    """Seconds from the start of the turn to the end of the step."""
    losses: list[float | None] = field(default_factory=list)
    samples: list[int] = field(default_factory=list)
    tokens: list[int | None] = field(default_factory=list)
    flops: list[float | None] = field(default_factory=list)
    skipped: list[bool] = field(default_factory=list)
    input_seconds: list[float | None] = field(default_factory=list)
    token_seconds: list[list[float]] = field(default_factory=list)
    """For each step of a generation, the time of each token."""
    peak_memory_bytes: int | None = None
    threads: int = 1
    lone_thread: bool = False
    """Whether one thread did all the work, with no other process beside it."""
    compilations: int = 0
    """By the back end's own compiler, so far."""
    fallbacks: list[str] = field(default_factory=list)
    host_share: float | None = None
    """The share of the turn in which the device had no queue of work."""
    notes: list[str] = field(default_factory=list)
    model_inputs: tuple[list[int], list[int]] = field(default_factory=lambda: ([], []))
    """Their elements in each step that was watched so far, and their first shape."""
    recorded: dict[str, Recorded] = field(default_factory=dict)
    """What `record` was given since the last turn."""
    profile: RankProfile | None = None
    counts: RankCounts | None = None
    stacks: list[StackTime] = field(default_factory=list)
    recompilations: list[Recompiled] = field(default_factory=list)
    memory_bytes: int | None = None
    """In a watched job, what is in use now. The next two are its totals so far."""
    evaluations: int = 0
    checkpoints: int = 0
    held_back: list[str] = field(default_factory=list)
    """The addresses that it has tried to upload to."""
    ending_seconds: float | None = None
    """If the script has ended, the time from its last step to its end."""
    seconds: dict[str, float] = field(default_factory=dict)
    """From the probes' process, in place of all the above: each probe's time."""


Message = Started | Alive | Compiling | Failed | Exited | Ready | Turn


class ScriptTooShort(HwbenchError):
    """A script ended before its timed steps were over."""

    def __init__(self, message: str, steps: int) -> None:
        super().__init__(message)
        self.steps = steps


class Channel:
    """A worker's end of its connection to the host."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._lines = self._socket.makefile("rb")

    def send(self, message: Message) -> None:
        self._socket.sendall(json.dumps(message, default=vars).encode() + b"\n")

    def next_turn(self) -> Order:
        """Wait for the next turn."""
        return Order(**json.loads(self._lines.readline()))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])
