"""Watching what reaches the model in a step, whatever loop calls it."""

import math
import threading
from typing import Any, NamedTuple

import torch
from torch._dynamo.callback import on_compile_start
from torch.nn import Module

from pytest_hwbench.worker.batches import is_token_ids, named_tensors

_MOST_STEPS = 32
# Module.__call__ defers to this attribute. Unlike a hook, it is left out of copies and pickles,
# and compiled code neither traces nor guards it.
_SLOT = "_compiled_call_impl"


class ModelCall(NamedTuple):
    """The main input of one call of the model."""

    shape: list[int]
    is_token_ids: bool
    with_gradients: bool


class ModelInputs:
    """Records the main input of the first module with trainable parameters that a step calls."""

    def __init__(self) -> None:
        self.watching = False
        self.elements: list[int] = []
        """In each sized step that called the model."""
        self.shape: list[int] = []
        """In the first of those steps."""
        self.evaluations = 0
        """The steps in which the model was called without gradients."""
        self.counts_samples = False
        """Whether every call that trains is sized, for want of a DataLoader."""
        self._sizing = False
        self._following = False
        self._evaluated = False
        self._steps = 0
        self._calls: list[ModelCall] = []
        self._model: Module | None = None
        self._sequence_first = False
        self._own_slot: Any = None
        self._call: Any = None
        on_compile_start(lambda _: self._stop_searching())  # Or the search would be compiled in.

    def follow(self, *, counts_samples: bool = False) -> None:
        """Go on watching even in the steps that are not sized."""
        self._following, self.counts_samples = True, counts_samples
        self.watch(self._sizing)

    def stop(self) -> None:
        self._following = False
        self.watch(False)

    def watch(self, wanted: bool) -> None:
        """Start or stop sizing steps. Once stopped, nothing of this is left in a step's path."""
        self._sizing = wanted and self._steps < _MOST_STEPS
        self.watching = self._sizing or self._following
        if self.watching and self._model is None:
            self._search()
        elif not self.watching:
            self._stop_searching()
            if self._model is not None:
                vars(self._model)[_SLOT] = self._own_slot
                self._model = None

    def count(self, declared: int) -> tuple[int, int | None]:
        """The samples and tokens that this step has trained on so far."""
        samples = tokens = 0
        for call in (calls := [call for call in self._calls if call.with_gradients]):
            is_sequence = call.is_token_ids or len(call.shape) == 3
            samples += call.shape[
                self._sequence_first and is_sequence and call.shape[0] != declared
            ]
            tokens += math.prod(call.shape)
        return samples, tokens if calls and all(call.is_token_ids for call in calls) else None

    def end_step(self) -> None:
        # A script may evaluate between its steps, and that is not what it trains on.
        trained = [call for call in self._calls if call.with_gradients]
        self.evaluations += self._evaluated
        self._evaluated = False
        if self._sizing and (calls := trained or self._calls):
            self.elements.append(sum(math.prod(call.shape) for call in calls))
            self.shape = self.shape or calls[0].shape
        self._calls = []
        self._steps += self._sizing
        self.watch(self._sizing)

    def end_job(self) -> None:
        """Count an evaluation that follows the last step."""
        self.evaluations += self._evaluated

    def _search(self) -> None:
        if self._call:
            return
        call = self._call = Module.__call__

        def searching(module: Module, /, *arguments: Any, **keywords: Any) -> Any:
            if not torch.compiler.is_compiling():
                self._consider(module, arguments, keywords)
            return call(module, *arguments, **keywords)

        Module.__call__ = searching  # type: ignore[method-assign]

    def _stop_searching(self) -> None:
        if self._call:
            Module.__call__, self._call = self._call, None  # type: ignore[method-assign]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _consider(self, module: Module, *inputs: Any) -> None:
        if not self._call or threading.current_thread() is not threading.main_thread():
            return
        if any(p.requires_grad for p in module.parameters()) and main_input(inputs) is not None:
            self._stop_searching()
            self._model, self._own_slot = module, getattr(module, _SLOT, None)
            self._sequence_first = any(
                getattr(x, "batch_first", 1) is False for x in module.modules()
            )
            call = self._own_slot or module._call_impl

            def recording(*arguments: Any, **keywords: Any) -> Any:
                if not torch.compiler.is_compiling():
                    trains = torch.is_grad_enabled()
                    self._evaluated |= not trains
                    # Sizing takes some microseconds, which most steps are spared.
                    if self._sizing or (trains and self.counts_samples):
                        self._record(arguments, keywords)
                return call(*arguments, **keywords)

            vars(module)[_SLOT] = recording

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _record(self, *inputs: Any) -> None:
        if (tensor := main_input(inputs)) is not None:
            call = ModelCall(list(tensor.shape), is_token_ids(tensor), torch.is_grad_enabled())
            self._calls.append(call)


def main_input(inputs: Any) -> torch.Tensor | None:
    """`input_ids`, or token ids that come first, or else the largest tensor that is no mask."""
    tensors = [
        (name, tensor)
        for name, tensor in named_tensors(inputs)
        if "mask" not in name
        and tensor.ndim
        and tensor.dtype != torch.bool
        and not tensor.is_nested
    ]

    def rank(name: str, tensor: torch.Tensor) -> tuple[Any, ...]:
        leads = name == "0.0" and is_token_ids(tensor)
        return name.endswith(".input_ids"), leads, tensor.numel(), tensor.shape

    return max(tensors, key=lambda each: rank(*each))[1] if tensors else None
