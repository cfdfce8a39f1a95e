"""The step clock: every timed loop tells it about each optimizer step."""

from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo.callback import on_compile_end, on_compile_start

from pytest_hwbench.case import Case
from pytest_hwbench.worker.backends import Backend
from pytest_hwbench.worker.protocol import Channel, Turn
from pytest_hwbench.worker.stack import describe_stack

_TUNING_STEPS = 2


@dataclass(slots=True)
class Step:
    """What a loop knows about a step. Tensors stay on the device until the turn ends."""

    loss: torch.Tensor
    samples: int
    tokens: int | None = None
    flops: float | None = None
    skipped: torch.Tensor | None = None
    """Whether the gradient scaler left the weights as they were."""


class StepClock:
    """Runs a loop in the turns that the pytest process asks for, with one device sync a turn."""

    def __init__(self, case: Case, backend: Backend, channel: Channel) -> None:
        self._distributed = case.world_size > 1
        self._backend = backend
        self._channel = channel
        self._taken = 0
        self._wanted = 0
        self._steps: list[Step] = []
        self._marks: list[Any] = []
        on_compile_start(lambda _: channel.send("compiling", active=True))
        on_compile_end(lambda _: channel.send("compiling", active=False))

    def start(self, *, work: dict[str, Any], batches_in_flight: int) -> None:
        """Report that set-up is over, and wait for the first turn."""
        self._channel.send(
            "ready",
            work=work,
            batches_in_flight=batches_in_flight,
            stack=describe_stack(self._backend),
        )
        self._await_turn()

    def tick(self, step: Step) -> None:
        """End a step. After a turn's last step, this returns when the next turn begins."""
        self._marks.append(self._backend.mark())
        self._steps.append(step)
        if len(self._steps) == self._wanted:
            self._channel.send("turn", **self._account())
            if self._taken < _TUNING_STEPS <= self._taken + self._wanted:
                self._backend.forget_autotuning()
            self._taken += self._wanted
            self._await_turn()

    def _await_turn(self) -> None:
        self._wanted = self._channel.next_turn()
        if self._distributed:
            torch.distributed.barrier()
        self._backend.synchronize()
        self._steps = []
        self._marks = [self._backend.mark()]

    def _account(self) -> Turn:
        self._backend.synchronize()
        start, *ends = self._marks
        return Turn(
            ends=[self._backend.seconds_between(start, end) for end in ends],
            losses=[float(step.loss) for step in self._steps],
            samples=[step.samples for step in self._steps],
            tokens=[step.tokens for step in self._steps],
            flops=[step.flops for step in self._steps],
            skipped=[bool(step.skipped) for step in self._steps],
            peak_memory_bytes=self._backend.peak_memory_bytes(),
            threads=torch.get_num_threads(),
        )
