"""From a side's launches, and where they were taken, to the record of a measurement."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from pytest_hwbench.case import Case
from pytest_hwbench.engine.launches import LaunchResult, SideProfile
from pytest_hwbench.engine.request import Request
from pytest_hwbench.engine.rounds import Round
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.hardware.catalogue import price_of
from pytest_hwbench.processes.host import Allocation, Host
from pytest_hwbench.records.measurement import (
    Environment,
    Hardware,
    Key,
    Launch,
    Measurement,
    Observation,
    Settings,
    Work,
)
from pytest_hwbench.records.methods import Methods
from pytest_hwbench.worker.protocol import Ready
from pytest_hwbench.workspace.arguments import recorded_arguments
from pytest_hwbench.workspace.side import Side

_LAUNCHES_WITH_STACKS = 2
"""More would make a baseline large, and a diagnosis no better."""
_FACTS = (
    *("task", "epoch_samples", "metrics", "recipe", "notes"),
    *("samples_declared", "samples_from_model"),
)


def kept_rounds(rounds: Sequence[Round]) -> list[Round]:
    """Those that no later round has had forgotten."""
    kept: list[Round] = []
    for each in rounds:
        forgotten = [x for x in rounds[: each.spec.forgets] if x.spec.shared == each.spec.shared]
        kept = [x for x in kept if x not in forgotten] + [each]
    return kept


@dataclass(frozen=True, kw_only=True)
class RunContext:
    """Which case is measured, where, and at which commit."""

    id: str
    case: Case
    allocation: Allocation
    commit: str | None
    price: float | None
    """Dollars per device-hour."""

    @classmethod
    def of(cls, request: Request, host: Host, world_size: int | None = None) -> "RunContext":
        """`world_size` is the one that a command was seen to have."""
        case, case_id = request.side.job.case, request.id
        allocation = host.allocate(case, oversubscribe=True)
        if world_size not in (None, case.world_size):
            declared = rf"(?<=-{case.precision}-ws){case.world_size}\b"
            case_id = re.sub(declared, str(world_size), case_id, count=1)
            case = replace(case, world_size=world_size)
            if not case.traits.is_accelerator:  # There, ranks may share a device if they like.
                allocation = host.allocate(case, oversubscribe=True)
        price = price_of(request.prices, allocation.device)
        return cls(id=case_id, case=case, allocation=allocation, commit=request.commit, price=price)

    @property
    def key(self) -> Key:
        case, allocation = self.case, self.allocation
        memory_gib = round(allocation.memory_bytes / 2**30) if case.traits.is_accelerator else None
        return Key(
            id=self.id,
            scale=case.scale,
            data=f"local:{Path(case.data).name}" if "/" in case.data else case.data,
            weights=case.weights,
            hardware=Hardware(device=allocation.device, memory_gib=memory_gib, cpu=allocation.cpu),
        )

    def observation(
        self,
        side: Side,
        devices: list[str],
        ready: Ready,
        work: Work,
        threads: int,
        methods: Methods,
    ) -> Observation:
        command, allocation = side.job.command, self.allocation
        case = replace(side.job.case, world_size=ready.world_size)
        return Observation(
            key=self.key.model_copy(update={"ignores": tuple(ready.ignores)}),
            settings=Settings(**{name: getattr(case, name) for name in Settings.model_fields}),
            recorded_at=datetime.now(UTC).replace(microsecond=0),
            commit=self.commit,
            environment=Environment(
                host=",".join(allocation.hosts),
                kernel=allocation.kernel,
                driver=allocation.driver,
                devices=devices,
                threads=threads,
                stack=ready.loaded.stack,
                distributions=ready.loaded.distributions,
                switches=ready.switches,
                variables=ready.variables,
            ),
            work=work,
            script_arguments=recorded_arguments(command.arguments, side.interpreter)
            if command
            else None,
            precision_seen=ready.facts.precision,
            methods=methods,
        )

    def measurements(
        self, sides: Sequence[Side], devices: list[str], rounds: Sequence[Round], first: Round
    ) -> list[Measurement]:
        """One for each side. Only the `first` round scores an evaluation."""
        check_environments_differ(sides, [result.ready for result in first.results])
        return [
            self._measurement(side, index, devices, rounds, first.results[index])
            for index, side in enumerate(sides)
        ]

    def _measurement(
        self,
        side: Side,
        index: int,
        devices: list[str],
        rounds: Sequence[Round],
        first: LaunchResult,
    ) -> Measurement:
        timed: list[Launch] = []
        shared, confirming, results = [], [], []
        profile = SideProfile()
        for each in rounds:
            if each.profiles:
                profile = each.profiles[index]
            if not each.results:
                continue
            results.append(each.results[index])
            launch = each.results[index].launch
            if each.spec.steps is not None:
                confirming.append(launch.model_copy(update={"stacks": None}))
            elif each.spec.shared:
                shared.append(launch)
            elif len(timed) < _LAUNCHES_WITH_STACKS:
                timed.append(launch)
            else:
                timed.append(launch.model_copy(update={"stacks": None}))
        ranks, peak_flops = first.ready.world_size, self.allocation.peak_flops
        observation = self.observation(
            side, devices, first.ready, first.work, first.threads, first.methods
        )
        return Measurement(
            **dict(observation),
            **{name: getattr(first.ready.facts, name) for name in _FACTS},
            peak_flops=peak_flops and peak_flops * ranks,
            epochs=side.job.epochs,
            price_per_hour=self.price and self.price * ranks,
            oversubscribed=self.allocation.oversubscribed,
            held_back=sorted({address for result in results for address in result.held_back}),
            launches=timed,
            shared_launches=shared,
            confirmations=confirming,
            recorded={name: x for result in results for name, x in result.recorded.items()},
            profile=profile.profile,
            profile_error=profile.error,
        )


def check_environments_differ(sides: Sequence[Side], ready: Sequence[Ready]) -> None:
    """A command may name its own Python, and so be compared with itself."""
    pythons = [Path(side.interpreter.python).parent for side in sides]
    if sides[0].job.command and len(set(pythons)) > len({each.python for each in ready}):
        raise HwbenchError(
            f"both sides ran in {ready[0].python}, so nothing was compared. Start the command with "
            f"a program that {pythons[1]} has too, such as `python`, and not with a path"
        )
