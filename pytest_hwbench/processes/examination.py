"""Sampling one machine's devices, their links and its disk, for `hwbench health`."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pytest_hwbench.case import Case
from pytest_hwbench.hardware.cores import top_speed
from pytest_hwbench.hardware.leases import lease
from pytest_hwbench.hardware.machine import AbsentHardware
from pytest_hwbench.hardware.pool import Pool
from pytest_hwbench.hardware.telemetry import Monitor, summarize
from pytest_hwbench.processes.host import LocalHost
from pytest_hwbench.processes.workers import PREPARATION_TIMEOUT_SECONDS, WorkerError, Workers
from pytest_hwbench.records.health import HostSamples, Sampled
from pytest_hwbench.registry.devices import DEVICES, drivers
from pytest_hwbench.simulator.gpus import SIMULATED_DRIVER
from pytest_hwbench.verdict.pairs import schedule
from pytest_hwbench.worker.protocol import Factory, Job, Order, Turn
from pytest_hwbench.workspace.side import Interpreter, Side

LOAD_SECONDS = {"small": 10.0, "full": 60.0}
_MOST_CPU_RANKS = 4
_CHECKS = Factory(
    module="pytest_hwbench.workloads.health_checks",
    name="build",
    file=str(Path(__file__).parents[1] / "workloads/health_checks.py"),
)


@dataclass(frozen=True, kw_only=True)
class Examination:
    """What one machine is asked to find out about itself."""

    name: str
    """What the report calls the machine."""
    backend: str | None
    """With None, its accelerators or, if it has none, its cores."""
    seconds: float | None
    rounds: int
    timeout: float
    data: str = "synthetic"


def checking(case: Case, what: str, **arguments: Any) -> Side:
    job = Job(case=case, factory=_CHECKS, arguments={"what": what, **arguments})
    return Side(interpreter=replace(Interpreter.here(), cwd="/"), job=job)


def case_for(backend: str, **fields: Any) -> Case:
    scale: Any = "full" if DEVICES[backend].is_accelerator else "small"
    return Case(device=backend, scale=scale, **fields)


def examine_node(host: LocalHost, check_in: Callable[[], None], asked: Examination) -> HostSamples:
    """What a node's agent runs."""
    return Examiner(host, asked, lambda _: check_in()).run()


@dataclass
class Speeds:
    """What one rank's checks have recorded, round by round."""

    samples: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    units: dict[str, str] = field(default_factory=dict)

    def add(self, turn: Turn, scale: float = 1) -> None:
        for name, each in turn.recorded.items():
            self.samples[name].append(each.last * scale)
            self.units[name] = each.unit or ""


class Examiner:
    """Holds all of one kind of device, and runs the checks on them."""

    def __init__(
        self, host: LocalHost, asked: Examination, on_progress: Callable[[str], None]
    ) -> None:
        self._host = host
        self._asked = asked
        self._show = on_progress
        self._backend = asked.backend or self._accelerator() or "cpu"
        self._case = case_for(self._backend, data=asked.data)
        self._pools = host.machine.pools(self._backend)
        self._names = {x: self._name(x) for pool in self._pools for x in pool.ids}

    def run(self) -> HostSamples:
        with ExitStack() as stack:
            for pool in self._pools:
                stack.enter_context(
                    lease(pool, len(pool.ids), lambda: self._show("waiting for devices"))
                )
            devices = self._devices()
            working = {part.name for part in devices if not part.error}
            pool = max(self._pools, key=lambda each: len(each.ids))
            ids = [x for x in pool.ids if self._names[x] in working]
            others = list(self._together(pool, ids))
        return HostSamples(
            backend=self._backend,
            simulated=self._pools[0].driver == SIMULATED_DRIVER,
            parts=[*devices, *self._lost(), *others],
        )

    def _accelerator(self) -> str | None:
        """A driver that is loaded and shows no device is a fault, and not a machine without any."""
        for backend, driver in drivers().items():
            found, problem = self._host.machine.accelerators(backend)
            if found:
                return backend
            if driver.loaded_file and Path(driver.loaded_file).exists():
                raise AbsentHardware(f"its {driver.vendor} driver shows no device: {problem}")
        return None

    def _name(self, device: str) -> str:
        if not self._case.traits.is_accelerator:
            return f"core {device}"
        listed = [each.id for each in self._host.machine.accelerators(self._backend)[0]]
        return f"{self._backend}:{device if device.isdecimal() else listed.index(device)}"

    def _lost(self) -> Iterator[Sampled]:
        if self._case.traits.is_accelerator:
            for error in self._host.machine.accelerators(self._backend)[0][0].lost_peers:
                name = error.partition(" did")[0]
                yield Sampled(
                    kind="accelerator", host=self._asked.name, name=name, model="", error=error
                )

    def _launch(self, side: Side, pool: Pool, ids: Sequence[str], stack: ExitStack) -> Workers:
        cores = pool.cores_by_rank(ids) if self._case.traits.is_accelerator else ()
        side = replace(side, job=replace(side.job, devices=tuple(ids), host_cores=cores))
        return stack.enter_context(closing(self._host.launch(side, "its worker")))

    def _devices(self) -> list[Sampled]:
        """Each device has a launch of its own, so that one which fails stops no other."""
        seconds, errors = self._asked.seconds or LOAD_SECONDS[self._case.scale], {}
        pools = {device: pool for pool in self._pools for device in pool.ids}
        speeds = {device: Speeds() for device in pools}
        self._show("starting a worker on each device")
        with ExitStack() as stack:
            driver, environ = self._case.traits.driver, self._host.machine.environ
            monitor = driver and stack.enter_context(closing(Monitor(driver, list(pools), environ)))
            launches = {
                device: self._launch(
                    checking(self._case, "device", precisions=self._precisions(pool)),
                    pool,
                    [device],
                    stack,
                )
                for device, pool in pools.items()
            }

            def on_each(action: Callable[[str], object]) -> None:
                for device in [x for x in launches if x not in errors]:
                    try:
                        action(device)
                    except WorkerError as error:
                        errors[device] = error.summary

            on_each(lambda x: launches[x].collect(self._set_up_timeout))
            start, rounds = time.monotonic(), 0
            while len(errors) < len(pools) and (
                rounds < self._asked.rounds or time.monotonic() - start < seconds
            ):
                left = max(0, seconds - (time.monotonic() - start))
                self._show(f"loading {len(pools):,} devices, about {left:.0f} s more")
                on_each(lambda x: launches[x].send(Order(steps=1)))
                on_each(lambda x: speeds[x].add(launches[x].end_turn(self._asked.timeout)[0]))
                rounds += 1
            window, ours = (start, time.monotonic()), {p for x in launches.values() for p in x.pids}
            readings = monitor.readings(window[1]) if monitor else {}
        return [
            self._device(device, pools[device], speeds[device], errors.get(device)).model_copy(
                update={"telemetry": summarize(readings[device], [window], ours, 1)}
                if device in readings
                else {}
            )
            for device in sorted(pools, key=lambda x: (len(self._names[x]), self._names[x]))
        ]

    @property
    def _set_up_timeout(self) -> float:
        return PREPARATION_TIMEOUT_SECONDS if self._case.static_shapes else self._asked.timeout

    def _precisions(self, pool: Pool) -> list[str]:
        if not self._case.traits.is_accelerator:
            return ["fp32"]
        return ["fp32", "fp16" if pool.capability and pool.capability < (8, 0) else "bf16"]

    def _device(self, device: str, pool: Pool, speeds: Speeds, error: str | None) -> Sampled:
        samples, card = dict(speeds.samples), pool.card
        samples.pop("answers", None)
        wrong, digests = samples.pop("wrong_answers", []), samples.pop("answer_digest", [])
        product = f"matrix_product_{self._precisions(pool)[-1]}"
        units = speeds.units | {"when_hot": "FLOP/s"}
        if pool.card and product in samples:  # A card that slows as it warms does so late.
            samples["when_hot"] = samples[product][-self._asked.rounds :]
        peaks = {f"matrix_product_{x}": card and card.peak_flops(x) for x in self._precisions(pool)}
        if card and self._case.traits.can_be_simulated:  # Only these have their bandwidth listed.
            peaks["memory_bandwidth"] = card.gb_per_second * 1e9
        on_cpu = not self._case.traits.is_accelerator
        return Sampled(
            kind="core" if on_cpu else "accelerator",
            host=self._asked.name,
            name=self._names[device],
            model=f"{self._host.machine.cpu_model}{top_speed(int(device))}"
            if on_cpu
            else pool.name,
            uuid=None if on_cpu else device,
            samples=samples,
            units={name: units[name] for name in samples},
            peaks={name: peak for name, peak in peaks.items() if peak},
            software=f"torch {version('torch')}, driver {pool.driver}",
            wrong_answers=sum(map(bool, wrong)),
            digest=int(digests[0]) if digests else None,
            error=error,
        )

    def _together(self, pool: Pool, ids: list[str]) -> Iterator[Sampled]:
        """The host's collectives and disk, and the links between its devices."""
        traits, name = self._case.traits, self._asked.name
        if not traits.is_accelerator:
            ids = ids[:_MOST_CPU_RANKS]
        sizes = traits.world_sizes or [len(ids)]
        ids = ids[: max((x for x in sizes if x <= len(ids)), default=0)]
        pairs = schedule(len(ids)) if traits.has_peer_links else []
        partners = [
            [{**dict(each), **{b: a for a, b in each}}.get(rank) for rank in range(len(ids))]
            for each in pairs
        ]
        world, ranks, disk, error = replace(self._case, world_size=len(ids)), [], [], None
        try:
            if len(ids) > 1:
                self._show("timing collectives and links")
                ranks = self._sample(checking(world, "host", partners=partners), pool, ids)
            if ids:
                self._show("timing the disk")
                disk = self._sample(checking(self._case, "storage"), pool, ids[:1])
        except WorkerError as failure:
            error = failure
        samples = {
            check: [
                min(each) * len(ranks)
                for each in zip(*(x.samples[check] for x in ranks), strict=True)
            ]
            for check in (ranks[0].samples if ranks else ())
            if not check.startswith("link_")
        } | (disk[0].samples if disk else {})
        yield Sampled(
            kind="host",
            host=name,
            name=name,
            model=f"{len(ids)} x {pool.name} with {self._host.machine.cpu_model}",
            samples=samples,
            units=dict.fromkeys(samples, "B/s"),
            error=f"its collectives or its disk failed: {error.summary}" if error else None,
            hung=bool(error and error.stalled_seconds),
        )
        for index, each in enumerate(pairs if ranks else []):
            for pair in each:
                ends = tuple(self._names[ids[rank]] for rank in pair)
                both = (ranks[rank].samples[f"link_{index}"] for rank in pair)
                yield Sampled(
                    kind="link",
                    host=name,
                    name=" <-> ".join(ends),
                    model=f"between two {pool.name}",
                    ends=ends,
                    samples={"exchange": list(map(min, *both))},
                    units={"exchange": "B/s"},
                )

    def _sample(self, side: Side, pool: Pool, ids: list[str]) -> list[Speeds]:
        speeds = [Speeds() for _ in ids]
        with ExitStack() as stack:
            workers = self._launch(side, pool, ids, stack)
            workers.collect(self._set_up_timeout)
            for _ in range(self._asked.rounds):
                turns = workers.take_turn(Order(steps=1), self._asked.timeout)
                for rank, turn in zip(speeds, turns, strict=True):
                    rank.add(turn)
        return speeds
