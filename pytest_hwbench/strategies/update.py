"""The step that torch's own strategies share: accumulate, unscale, clip and update."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from pytest_hwbench.case import Case, Training
from pytest_hwbench.precisions import NUMBER_FORMATS
from pytest_hwbench.strategies.base import Outcome


class Update:
    """Turns losses into gradients, and gradients into an optimizer step."""

    def __init__(
        self,
        parameters: Sequence[torch.Tensor],
        optimizer: torch.optim.Optimizer,
        training: Training,
        case: Case,
        device: torch.device,
    ) -> None:
        self._parameters = parameters
        self._optimizer = optimizer
        self._max_norm = training.max_grad_norm
        scales = NUMBER_FORMATS[case.precision].scales_loss
        self._scaler = torch.amp.GradScaler(device.type) if scales else None
        self._one = torch.ones((), device=device)
        if self._scaler:
            zero_momentum(optimizer)

    def backward(self, loss: torch.Tensor) -> None:
        (self._scaler.scale(loss) if self._scaler else loss).backward()

    def apply(self) -> torch.Tensor | None:
        """Step, and say whether the scaler skipped it."""
        scaler, skipped = self._scaler, None
        if scaler:
            self._unscale(scaler)
        if self._max_norm is not None:
            self._clip(self._max_norm)
        if scaler:
            scale = scaler.scale(self._one)  # get_scale() would sync the device.
            scaler.step(self._optimizer)
            scaler.update()
            skipped = was_skipped(scale, scaler.scale(self._one))
        else:
            self._optimizer.step()
        self._optimizer.zero_grad()
        return skipped

    def _unscale(self, scaler: torch.amp.GradScaler) -> None:
        if self._max_norm is not None:  # Otherwise the scaler does it as it steps.
            scaler.unscale_(self._optimizer)

    def _clip(self, max_norm: float) -> None:
        torch.nn.utils.clip_grad_norm_(self._parameters, max_norm)


def accumulating_step(
    loss_of: Callable[[Any], torch.Tensor],
    update: Update,
    before_last: Callable[[], AbstractContextManager[Any]],
) -> Callable[[Sequence[Any]], Outcome]:
    """`before_last` puts off the communication that only a step's last batch needs."""

    def learn(batch: Any, count: int) -> torch.Tensor:
        loss = loss_of(batch) if count == 1 else loss_of(batch).float() / count
        update.backward(loss)
        # The next replay of torch.compile's CUDA graphs overwrites their outputs.
        has_graphs = "torch._inductor.cudagraph_trees" in sys.modules
        return loss.detach().clone() if has_graphs else loss.detach()

    def step(batches: Sequence[Any]) -> Outcome:
        *early, last = batches
        if not early:
            return learn(last, 1), update.apply()
        with before_last():
            losses = [learn(batch, len(batches)) for batch in early]
        return sum(losses, learn(last, len(batches))), update.apply()

    return step


def was_skipped(scale: torch.Tensor, new_scale: torch.Tensor) -> torch.Tensor:
    """A gradient scaler's scale falls exactly when it skips a step."""
    return (new_scale < scale) | (new_scale == 0)


def zero_momentum(optimizer: torch.optim.Optimizer) -> None:
    """Fused SGD leaves its momentum uninitialised if the scaler skips the first step."""
    if isinstance(optimizer, torch.optim.SGD):
        for group in optimizer.param_groups:
            if group["fused"] and group["momentum"]:
                for parameter in group["params"]:
                    state = optimizer.state[parameter]
                    state.setdefault("momentum_buffer", torch.zeros_like(parameter))
