"""The harness against other loops over the same steps, in alternating turns on one device."""

import math
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from pytest_hwbench import workloads
from pytest_hwbench.case import Case
from pytest_hwbench.engine.pacing import Pace
from pytest_hwbench.engine.prober import Prober
from pytest_hwbench.engine.runner import Runner
from pytest_hwbench.hardware.machine import Machine
from pytest_hwbench.precisions import Precision
from pytest_hwbench.processes.host import LocalHost
from pytest_hwbench.scratch import scratch_folder
from pytest_hwbench.worker.protocol import Factory, Job
from pytest_hwbench.workspace.side import Interpreter, Side, locate
from speed.figures import Figure, mean_and_margin

WORKLOADS = {
    "mlp": {"small": 128, "full": 128},
    "gpt2_clm": {"small": 2, "full": 8},
    "bert_ner": {"small": 8, "full": 8},
    "vit_food101": {"small": 8, "full": 64},
    "cifar_resnet50": {"small": 16, "full": 128},
}
"""Each factory's batch sizes."""


@dataclass(frozen=True)
class _Loop:
    """A loop that the harness is held against."""

    label: str
    kind: str
    least: float | None
    """The target for the harness's throughput over this loop's."""
    warm: bool = True
    """Whether each turn begins with untimed steps. Otherwise it follows the probes."""
    shared: bool = False
    """Whether it runs at once with the harness on one core, so that neither is ever paused."""


_LOOPS = (
    _Loop("a bare loop", "bare", 0.99),
    _Loop("a bare loop that follows the probes", "bare", None, warm=False),
    _Loop("Trainer", "trainer", 1.0),
)
_SHARED = _Loop("a bare loop on the same core", "bare", 0.99, warm=False, shared=True)
_TIMEOUT_SECONDS = 300
_WARMUP_STEPS = 6
_WORKLOAD = Factory(
    module="speed.loops", name="workload", file=str(Path(__file__).with_name("loops.py"))
)


def figures(
    device: str, precision: Precision, launches: int, names: list[str] | None
) -> Iterator[Figure]:
    with closing(LocalHost(Machine())) as host:
        for name in names or WORKLOADS:
            case = Case(device=device, precision=precision)
            case = replace(case, scale="full" if case.traits.is_accelerator else "small")
            case = replace(case, batch_size=WORKLOADS[name][case.scale])
            yield from _against_rivals(host, case, name, launches)
        for name in names or WORKLOADS:
            if name != "mlp" and device == "cpu":
                yield _further_launch(host, name)


def _against_rivals(host: LocalHost, case: Case, name: str, count: int) -> Iterator[Figure]:
    side = Side(
        interpreter=Interpreter.here(),
        job=Job(case=case, factory=_WORKLOAD, arguments={"name": name}),
    )
    loops = [loop for loop in _LOOPS if name != "mlp" or loop.kind == "bare"]
    with host.reserve(case, lambda: None):
        with closing(Runner.started(side, host, _TIMEOUT_SECONDS)) as pilot:
            pilot.run(2 * _WARMUP_STEPS)
        rounds = [_round(host, side, loops, pilot.step_seconds) for _ in range(count)]
        if case.traits.computes_in_caller:
            loops.append(_SHARED)
            for each in rounds:
                each[_SHARED.label] = each["harness"] * _at_once(host, side, pilot.step_seconds)
    step_ms = 1e3 * median(each["harness"] for each in rounds)
    for loop in loops:
        mean, margin = mean_and_margin([math.log(x[loop.label] / x["harness"]) for x in rounds])
        yield Figure(
            f"Throughput over {loop.label}: `{name}`, {step_ms:.2g} ms steps",
            f"{math.exp(mean):.3f} ± {margin:.3f}",
            f"≥ {loop.least}" if loop.least else "",
            math.exp(mean) >= (loop.least or 0),
        )


def _round(
    host: LocalHost, side: Side, loops: list[_Loop], step_seconds: float
) -> dict[str, float]:
    """Fresh processes for every loop, and each one's seconds a step.

    The harness is paced as in a plain run: paused between turns, with the probes in between.
    """
    pace = Pace.of(side.job.case.traits)
    turn = pace.turn_steps(step_seconds)
    warmup_turns = math.ceil(_WARMUP_STEPS / turn) + 1
    timed_turns = math.ceil(pace.timed_steps(step_seconds, None) / turn)
    with ExitStack() as stack:
        runner = stack.enter_context(closing(Runner.started(side, host, _TIMEOUT_SECONDS)))
        prober = Prober.started(side, host, stack)
        rivals = {loop.label: _Rival(host, side, loop, turn, stack) for loop in loops}

        def harness() -> float:
            runner.run(turn)
            return sum(step.seconds for step in runner.steps[-turn:])

        takers = {"harness": harness} | {loop: rival.take_turn for loop, rival in rivals.items()}
        probed = {"harness", *(loop.label for loop in loops if not loop.warm)}
        totals = dict.fromkeys(takers, 0.0)
        for index in range(-warmup_turns, timed_turns):
            for name in list(takers)[:: -1 if index % 2 else 1]:
                if name in probed:
                    prober.run()
                seconds = takers[name]()
                totals[name] += seconds if index >= 0 else 0
    return {name: total / (timed_turns * turn) for name, total in totals.items()}


def _at_once(host: LocalHost, side: Side, step_seconds: float) -> float:
    """A bare loop's time over the harness's. It leaves only the cost of the harness's own loop."""
    steps = Pace.of(side.job.case.traits).timed_steps(step_seconds, None)
    with ExitStack() as stack:
        runner = stack.enter_context(closing(Runner.started(side, host, _TIMEOUT_SECONDS)))
        rival = _Rival(host, side, _SHARED, steps, stack)
        for _ in ("warm-up", "timed"):
            rival.begin_turn()
            Runner.run_at_once([runner], steps)
            seconds = rival.end_turn()
        return seconds / sum(step.seconds for step in runner.steps[-steps:])


class _Rival:
    """The process that runs such a loop, one turn at a time."""

    def __init__(
        self, host: LocalHost, side: Side, loop: _Loop, turn: int, stack: ExitStack
    ) -> None:
        address = str(stack.enter_context(scratch_folder()) / "socket")
        listener = stack.enter_context(socket.create_server(address, family=socket.AF_UNIX))
        lead = math.ceil(turn / 2) if loop.warm else 0
        arguments = {"loop": loop.kind, "address": address, "lead": lead, "turn": turn}
        arguments["shared"] = loop.shared
        job = replace(
            side.job,
            factory=replace(_WORKLOAD, name="rival"),
            arguments=side.job.arguments | arguments,
        )
        rival = replace(side, job=job, label="a rival")
        self._workers = stack.enter_context(closing(host.launch(rival, loop.label)))
        listener.settimeout(_TIMEOUT_SECONDS / 5)
        try:
            self._connection = stack.enter_context(listener.accept()[0])
        except TimeoutError:
            self._workers.collect(1)  # It raises, with the cause.
        self._connection.settimeout(_TIMEOUT_SECONDS)

    def take_turn(self) -> float:
        self.begin_turn()
        return self.end_turn()

    def begin_turn(self) -> None:
        with suppress(OSError):  # The turn's end tells why.
            self._connection.sendall(b"\n")

    def end_turn(self) -> float:
        with suppress(OSError, ValueError):
            return float(self._connection.recv(64))
        self._workers.collect(1)
        raise AssertionError("a rival answers only with an error")


def _further_launch(host: LocalHost, name: str) -> Figure:
    """From asking for a launch until it is ready to step, with the libraries preloaded."""
    medians = []
    for world_size in (1, 2):
        case = Case(world_size=world_size, batch_size=WORKLOADS[name]["small"])
        side = Side(
            interpreter=Interpreter.here(),
            job=Job(case=case, factory=locate(getattr(workloads, name))),
        )
        seconds = []
        with host.reserve(case, lambda: None):
            host.preload([side])
            for _ in range(5):
                start = time.monotonic()
                with closing(host.launch(side, "the worker")) as workers:
                    workers.collect(_TIMEOUT_SECONDS)
                    seconds.append(time.monotonic() - start)
        medians.append(median(seconds))
    return Figure(
        f"A further launch of `{name}`, 1 and 2 ranks",
        " and ".join(f"{seconds:.2f} s" for seconds in medians),
        "≤ 1.5 s",
        max(medians) <= 1.5,
    )
