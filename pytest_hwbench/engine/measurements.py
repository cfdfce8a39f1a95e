"""From a side's samples, and where they were taken, to the record of a measurement."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from pytest_hwbench.case import Case
from pytest_hwbench.engine.rounds import LaunchResult
from pytest_hwbench.processes.host import Allocation
from pytest_hwbench.records.measurement import (
    Environment,
    Hardware,
    Key,
    Measurement,
    Observation,
    Settings,
    Work,
)
from pytest_hwbench.worker.protocol import Ready
from pytest_hwbench.workspace.arguments import recorded_arguments
from pytest_hwbench.workspace.side import Side


@dataclass(frozen=True, kw_only=True)
class RunContext:
    """Where and at which commit a case is measured."""

    id: str
    allocation: Allocation
    commit: str | None
    price: float | None
    """Dollars a device-hour."""

    def key(self, case: Case) -> Key:
        allocation = self.allocation
        return Key(
            id=self.id,
            scale=case.scale,
            data=f"local:{Path(case.data).name}" if "/" in case.data else case.data,
            weights=case.weights,
            hardware=Hardware(
                device=allocation.device,
                memory_gib=round(allocation.memory_bytes / 2**30)
                if case.traits.is_accelerator
                else None,
                cpu=allocation.cpu,
            ),
        )

    def observation(
        self, side: Side, devices: list[str], ready: Ready, work: Work, threads: int
    ) -> Observation:
        case, allocation, words = side.job.case, self.allocation, side.job.script_arguments
        return Observation(
            key=self.key(case).model_copy(update={"ignores": tuple(ready.ignores)}),
            settings=Settings(**{name: getattr(case, name) for name in Settings.model_fields}),
            recorded_at=datetime.now(UTC).replace(microsecond=0),
            commit=self.commit,
            environment=Environment(
                host=",".join(allocation.hosts),
                kernel=allocation.kernel,
                driver=allocation.driver,
                devices=devices,
                threads=threads,
                stack=ready.stack,
                variables=ready.variables,
            ),
            work=work,
            script_arguments=None if words is None else recorded_arguments(words, side.interpreter),
        )

    def measurement(
        self, side: Side, devices: list[str], samples: Sequence[LaunchResult]
    ) -> Measurement:
        case, allocation, first = side.job.case, self.allocation, samples[0]
        return Measurement(
            **dict(self.observation(side, devices, first.ready, first.work, first.threads)),
            peak_flops=allocation.peak_flops and allocation.peak_flops * case.world_size,
            epochs=side.job.epochs,
            price_per_hour=self.price and self.price * case.world_size,
            oversubscribed=allocation.oversubscribed,
            held_back=sorted({address for sample in samples for address in sample.held_back}),
            launches=[sample.launch for sample in samples],
            recorded={name: x for sample in samples for name, x in sample.recorded.items()},
            **vars(first.ready.facts),
        )
