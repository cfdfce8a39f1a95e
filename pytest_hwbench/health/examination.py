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
from pytest_hwbench.health.records import Condition, HostSamples, Sampled
from pytest_hwbench.processes.host import LocalHost
from pytest_hwbench.processes.workers import PREPARATION_TIMEOUT_SECONDS, WorkerError, Workers
from pytest_hwbench.records.measurement import Telemetry
from pytest_hwbench.registry.devices import DEVICES, drivers
from pytest_hwbench.simulator.gpus import SIMULATED_DRIVER
from pytest_hwbench.worker.protocol import Factory, Job, Order, Turn
from pytest_hwbench.workspace.side import Interpreter, Side

LOAD_SECONDS = {"small": 10.0, "full": 60.0}
_MOST_CPU_RANKS = 4
_ALL_PAIRS_UP_TO = 8
_CHECKS = Factory(
    module="pytest_hwbench.health.checks",
    name="build",
    file=str(Path(__file__).with_name("checks.py")),
)

Pair = tuple[int, int]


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
    quick: bool = False
    """Whether only the driver is read."""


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

        self._seconds = asked.seconds or LOAD_SECONDS[self._case.scale]

    def run(self) -> HostSamples:
        parts = self._listed() if self._asked.quick else self._sampled()
        if self._case.traits.is_accelerator:  # Last, so that it shows what the load has done.
            found = self._host.machine.conditions(self._backend, list(self._names))
            parts = [_with_condition(part, found) if part.uuid else part for part in parts]
        simulated = self._pools[0].driver == SIMULATED_DRIVER
        return HostSamples(backend=self._backend, simulated=simulated, parts=parts)

    def _listed(self) -> list[Sampled]:
        """The host and its accelerators, with no samples."""
        name, pools = self._asked.name, self._pools * self._case.traits.is_accelerator
        devices = [
            Sampled(kind="accelerator", host=name, name=self._names[x], model=pool.name, uuid=x)
            for pool in pools
            for x in pool.ids
        ]
        return [*devices, *self._lost(), Sampled(kind="host", host=name, name=name, model="")]

    def _sampled(self) -> list[Sampled]:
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
        return [*devices, *self._lost(), *others]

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
        if device.isdecimal():
            return f"{self._backend}:{device}"
        accelerators, _ = self._host.machine.accelerators(self._backend)
        ids = [each.id for each in accelerators]
        return f"{self._backend}:{ids.index(device)}"

    def _lost(self) -> Iterator[Sampled]:
        """The devices that the driver counts, and that did not answer it."""
        if not self._case.traits.is_accelerator:
            return
        accelerators, _ = self._host.machine.accelerators(self._backend)
        for name, error in accelerators[0].lost_peers.items():
            yield Sampled(
                kind="accelerator", host=self._asked.name, name=name, model="", error=error
            )

    def _launch(self, side: Side, pool: Pool, ids: Sequence[str], stack: ExitStack) -> Workers:
        cores = pool.cores_by_rank(ids) if self._case.traits.is_accelerator else ()
        side = replace(side, job=replace(side.job, devices=tuple(ids), host_cores=cores))
        return stack.enter_context(closing(self._host.launch(side, "its worker")))

    def _devices(self) -> list[Sampled]:
        """Each device has a launch of its own, so that one which fails stops no other."""
        pools = {device: pool for pool in self._pools for device in pool.ids}
        speeds = {device: Speeds() for device in pools}
        errors: dict[str, str] = {}
        telemetry = {}
        self._show("starting a worker on each device")
        with ExitStack() as stack:
            monitor = None
            if driver := self._case.traits.driver:
                monitor = Monitor(driver, list(pools), self._host.machine.environ)
                stack.callback(monitor.close)
            launches = {}
            for device, pool in pools.items():
                side = checking(
                    self._case,
                    "device",
                    precisions=self._precisions(pool),
                    rounds=self._asked.rounds,
                    load_seconds=self._turn_seconds,
                )
                launches[device] = self._launch(side, pool, [device], stack)
            start, end = self._load(launches, speeds, errors)
            if monitor:
                ours = {pid for workers in launches.values() for pid in workers.pids}
                for device, readings in monitor.readings(end).items():
                    telemetry[device] = summarize(readings, [(start, end)], ours, 1)
        # Shorter names first, so that `core 2` comes before `core 10`.
        ordered = sorted(pools, key=lambda x: (len(self._names[x]), self._names[x]))
        return [
            self._device(x, pools[x], speeds[x], errors.get(x), telemetry.get(x), end - start)
            for x in ordered
        ]

    def _load(
        self, launches: dict[str, Workers], speeds: dict[str, Speeds], errors: dict[str, str]
    ) -> tuple[float, float]:
        """Work all devices at once, filling `speeds` and `errors`. Return the load's start and end.

        A core's load is its checks. An accelerator's follows them.
        """

        def on_each(action: Callable[[str], object]) -> None:
            for device in launches:
                if device in errors:
                    continue
                try:
                    action(device)
                except WorkerError as error:
                    errors[device] = error.summary

        def take_turn(doing: str) -> None:
            self._show(doing)
            on_each(lambda x: launches[x].send(Order(steps=1)))
            on_each(lambda x: speeds[x].add(launches[x].end_turn(self._asked.timeout)[0]))

        on_each(lambda x: launches[x].collect(self._set_up_timeout))
        for _ in range(self._asked.rounds if self._turn_seconds else 0):
            take_turn(f"checking {len(launches):,} devices")
        start = time.monotonic()
        rounds = 0
        while len(errors) < len(launches):
            left = self._seconds - (time.monotonic() - start)
            if rounds >= self._asked.rounds and left <= 0:
                break
            take_turn(f"loading {len(launches):,} devices, about {max(0, left):.0f} s more")
            rounds += 1
        return start, time.monotonic()

    @property
    def _turn_seconds(self) -> float:
        """That of an accelerator's load, whose second half is then enough for an interval."""
        return self._seconds / (2 * self._asked.rounds) if self._case.traits.is_accelerator else 0

    @property
    def _set_up_timeout(self) -> float:
        return PREPARATION_TIMEOUT_SECONDS if self._case.static_shapes else self._asked.timeout

    def _precisions(self, pool: Pool) -> list[str]:
        if not self._case.traits.is_accelerator:
            return ["fp32"]
        if pool.capability and pool.capability < (8, 0):  # bf16 came with Ampere.
            return ["fp32", "fp16"]
        return ["fp32", "bf16"]

    def _peaks(self, pool: Pool) -> dict[str, float]:
        if not pool.card:
            return {}
        peaks = {f"matrix_product_{x}": pool.card.peak_flops(x) for x in self._precisions(pool)}
        if self._case.traits.can_be_simulated:  # Only these have their bandwidth listed.
            peaks["memory_bandwidth"] = pool.card.gb_per_second * 1e9
        return {name: peak for name, peak in peaks.items() if peak}

    def _device(
        self,
        device: str,
        pool: Pool,
        speeds: Speeds,
        error: str | None,
        telemetry: Telemetry | None,
        load_seconds: float,
    ) -> Sampled:
        samples = dict(speeds.samples)
        # These come with the speeds, and are about the answers.
        samples.pop("answers", None)
        wrong = samples.pop("wrong_answers", [])
        digests = samples.pop("answer_digest", [])
        busy = samples.pop("busy", [])
        if "when_hot" in samples:  # A card that slows as it warms does so late.
            samples["when_hot"] = samples["when_hot"][-self._asked.rounds :]
        on_cpu = not self._case.traits.is_accelerator
        model = pool.name
        if on_cpu:
            model = f"{self._host.machine.cpu_model}{top_speed(int(device))}"
        return Sampled(
            kind="core" if on_cpu else "accelerator",
            host=self._asked.name,
            name=self._names[device],
            model=model,
            uuid=None if on_cpu else device,
            telemetry=telemetry,
            samples=samples,
            busy_share=round(sum(busy) / load_seconds, 3) if busy else None,
            units={name: speeds.units[name] for name in samples},
            peaks=self._peaks(pool),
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
        family = DEVICES[pool.card.family] if pool.card else traits
        sizes = (pool.card and pool.card.world_sizes) or family.world_sizes or [len(ids)]
        ids = ids[: max((x for x in sizes if x <= len(ids)), default=0)]
        rounds = schedule(len(ids)) if traits.has_peer_links else []
        partners = [_partners(pairs, len(ids)) for pairs in rounds]
        world = replace(self._case, world_size=len(ids))
        ranks: list[Speeds] = []
        disk = Speeds()
        error = None
        try:
            if len(ids) > 1:
                self._show("timing collectives and links")
                ranks = self._sample(checking(world, "host", partners=partners), pool, ids)
            if ids:
                self._show("timing the disk")
                [disk] = self._sample(checking(self._case, "storage"), pool, ids[:1])
        except WorkerError as failure:
            error = failure
        samples = _collective_speeds(ranks) | disk.samples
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
        if not ranks:
            return
        for index, pairs in enumerate(rounds):
            for pair in pairs:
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


def _with_condition(part: Sampled, found: dict[str, dict[str, Any]]) -> Sampled:
    if part.uuid not in found:
        return part.model_copy(update={"error": part.error or "its driver could not read it"})
    return part.model_copy(update={"condition": Condition(**found[part.uuid])})


def _collective_speeds(ranks: list[Speeds]) -> dict[str, list[float]]:
    """The host's speed in each round. A collective is only as fast as its slowest rank."""
    if not ranks:
        return {}
    speeds = {}
    for check in ranks[0].samples:
        if not check.startswith("link_"):
            rounds = zip(*(rank.samples[check] for rank in ranks), strict=True)
            speeds[check] = [min(each) * len(ranks) for each in rounds]
    return speeds


def _partners(pairs: list[Pair], count: int) -> list[int | None]:
    """Each rank's partner, or None for one that sits the round out."""
    partners: list[int | None] = [None] * count
    for one, other in pairs:
        partners[one] = other
        partners[other] = one
    return partners


def schedule(count: int) -> list[list[Pair]]:
    """Rounds of disjoint pairs among `count` ends.

    A few ends meet in every pair. Of many, each meets a number of others that grows as the
    logarithm of `count`, which is enough to tell a bad end from a bad partner.
    """
    seats = count + count % 2
    rounds: range | list[int] = range(seats - 1 if count > 1 else 0)
    if count > _ALL_PAIRS_UP_TO:
        rounds = [2**power - 1 for power in range((count - 1).bit_length())]
    return [[pair for pair in _round(seats, turn) if pair[1] < count] for turn in rounds]


def _round(seats: int, turn: int) -> list[Pair]:
    """A round-robin tournament's round, by the circle method."""
    circle = seats - 1
    others = (((turn + n) % circle, (turn - n) % circle) for n in range(1, seats // 2))
    return [(turn, circle), *((min(pair), max(pair)) for pair in others)]
