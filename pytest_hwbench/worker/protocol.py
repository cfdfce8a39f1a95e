"""What the host and the workers say to each other: JSON, one message per line.

A rank is sent a `Job` and then `Order`s, and answers with the other messages. Workers may lack a
schema library, so these are plain dataclasses, and the host checks what it receives.
"""

import json
import signal
import socket
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NoReturn

from pytest_hwbench.case import Case, Operation
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.layout import Layout, Shape
from pytest_hwbench.precisions import Precision
from pytest_hwbench.recording import Recorded
from pytest_hwbench.worker.private.view import View

VERSION = 4
"""A ref that has its own pytest-hwbench must have the same, since its workers are its own."""
MAX_JOB_BYTES = 64 * 1024
SIMULATED_GPUS = "HWBENCH_SIMULATED_GPUS"
"""The variable that is set in every process whose GPUs are simulated."""
TORCH_ONLY = "--torch-only"
"""Tells a fork server to preload nothing else. One that needs this answers with it."""
STACK_SIGNAL = signal.Signals.SIGRTMAX
"""It has a rank print its stack. A script may have its own use for SIGUSR1."""
REFUSAL = "refusal"
FAILURE = "failure"
"""The files, in a command's launch folder, in which a process leaves the cause of its end."""
JOB_FILE = "job.json"
SOCKET = "socket"
"""In a command's folder: its job, and where its ranks connect to the host."""

Within = Literal["wait", "backward", "collective"]
"""What a library was doing for the innermost line. A `wait` is for a thread or a process."""


@dataclass(frozen=True, kw_only=True)
class Factory:
    """Where to find a module-level function."""

    module: str
    name: str
    file: str


@dataclass(frozen=True, kw_only=True)
class Command:
    """A user's command, which is run as it was typed."""

    words: list[str]
    arguments: list[str] = field(default_factory=list)
    """Those of the words that are its script's own, which a baseline holds."""
    bare: bool = False
    """Whether it starts with a script or with `-m`, and so means the side's own Python."""
    starts_ranks: bool = False
    """Whether torchrun is put before a bare one."""
    any_world: bool = False
    """Whether its world size is the one that is seen, since the case names none."""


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
    load: str | None = None
    rounds: int = 0
    load_seconds: float = 0
    """After `rounds`, each step is only the check named `load`, for this long, as `when_hot`."""


@dataclass(frozen=True, kw_only=True)
class Job:
    """One launch's work: a factory's task, a command or, with neither, the machine probes."""

    case: Case
    factory: Factory | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    command: Command | None = None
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
    whole: bool = False
    """Whether it is followed as a whole job, with empty compile caches."""
    sampled: bool = False
    """Whether Python's stacks are sampled during set-up, and in the turns that ask for it."""
    follows_allocations: bool = False
    """Whether the device's memory that its set-up takes is tied to lines."""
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
        """Whether it is counted on a simulated card."""
        return self.counted and self.case.traits.can_be_simulated

    @property
    def runs_alone(self) -> bool:
        """Whether only rank 0 runs, which is enough for a count. A launcher starts them all."""
        return self.simulated and (self.command is None or self.command.starts_ranks)

    @property
    def local_ranks(self) -> int:
        """How many ranks run on this node."""
        return 1 if self.runs_alone else self.case.local_world_size

    @property
    def cores(self) -> tuple[int, ...]:
        """The CPU cores that it has leased."""
        on_cpu = not self.case.traits.is_accelerator
        return tuple(map(int, self.devices)) if on_cpu else self.host_cores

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
        fields["command"] = fields["command"] and Command(**fields["command"])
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
    release: bool = False
    """Whether to run on to the end, with no more answers."""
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
    steps: int = 0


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
    refused: bool = False
    """Whether it was a write that could not be kept private."""


@dataclass(kw_only=True)
class Exited:
    """A keeper's word that one of its ranks is gone, or that its command has ended."""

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
    precision: str | None = None
    """That of a command's matrix products, where its autograd graph shows them."""
    steps_in_several_calls: bool = False
    has_own_loss_scaler: bool = False
    """Whether a library other than `GradScaler` scales its loss."""


@dataclass(kw_only=True)
class Loaded:
    """The code that a rank has loaded so far. Libraries are known by the names that import them."""

    stack: dict[str, str] = field(default_factory=dict)
    distributions: dict[str, str] = field(default_factory=dict)
    sites: dict[str, str] = field(default_factory=dict)
    """The folder that each library is installed in."""
    files: list[str] = field(default_factory=list)
    """The project's modules, and the settings files that it read as it started."""


@dataclass(kw_only=True)
class Ready:
    """A rank's set-up is over."""

    kind: Literal["ready"] = "ready"
    work: StepSize = field(default_factory=StepSize)
    facts: Facts = field(default_factory=Facts)
    batches_in_flight: int = 0
    loaded: Loaded = field(default_factory=Loaded)
    switches: dict[str, str] = field(default_factory=dict)
    allocations: "list[StackTime]" = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    ignores: list[Literal["scale", "data"]] = field(default_factory=list)
    """The fields of its case that the benchmark never read."""
    rank: int = 0
    world_size: int = 1
    python: str = ""
    """The prefix of its environment."""
    set_up_steps: int = 0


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
    grown_bytes: int = 0
    """The memory that a child process gained there, or by which a rank's peak rose there."""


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
    precision: str | None
    uploads: bool
    calls: float
    counts: dict[str, float]
    """By metric, where not zero. For the peak, these are its tensors' bytes at that moment."""


@dataclass(kw_only=True)
class KernelWork:
    """Like kernels. The calls are per step, and the rest is per call."""

    kind: str
    precision: str
    shape: list[int]
    calls: float
    flops: int
    bytes: int


@dataclass(kw_only=True)
class RankCounts:
    """One rank's work per step."""

    totals: dict[str, float]
    sites: list[SiteWork]
    kernels: list[KernelWork]
    not_counted: list[str]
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
    loaded: Loaded | None = None
    """If it has imported more since it last said."""
    profile: RankProfile | None = None
    counts: RankCounts | None = None
    recompilations: list[Recompiled] = field(default_factory=list)
    held_bytes: int = 0
    device_memory_bytes: int = 0
    """In a whole job, what is in use now. The next two are its totals so far."""
    evaluations: int = 0
    checkpoints: int = 0
    cpu_seconds: float = 0.0
    began: float = 0.0
    """On the monotonic clock."""
    is_last: bool = False
    """Whether the script has come to its end, so that only Python's exit is left."""
    seconds: dict[str, float] = field(default_factory=dict)
    """From the probes' process, in place of all the above: each probe's time."""


Message = Started | Alive | Compiling | Failed | Exited | Ready | Turn


class Channel:
    """A worker's end of its connection to the host."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._lines = self._socket.makefile("rb")

    def send(self, message: Message) -> None:
        self._socket.sendall(json.dumps(message, default=vars).encode() + b"\n")

    def fail(self, error: HwbenchError) -> NoReturn:
        """Report an error that the job's own code must not catch, and wait to be ended."""
        self.send(Failed(message=str(error), crowded=False))
        while True:
            signal.pause()

    def next_turn(self) -> Order:
        """Wait for the next turn."""
        return Order(**json.loads(self._lines.readline()))


def shows_no_room(error: str) -> bool:
    """Whether a launch with this error might have worked with its devices to itself."""
    signs = ("out of memory", "busy or unavailable", "ALLOC_FAILED", "can't allocate memory")
    others = ("Failed to CUDA", "NRT_RESOURCE", "ddress already in use")  # The first is NCCL's.
    return any(sign in error for sign in (*signs, *others))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])
