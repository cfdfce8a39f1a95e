"""Timing a model that generates tokens: the first token, and each one after it."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import Any, cast

import torch

from pytest_hwbench.case import Generation
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.layout import Layout
from pytest_hwbench.precisions import NUMBER_FORMATS
from pytest_hwbench.tasks.training import notes_of
from pytest_hwbench.worker.backend import Backend
from pytest_hwbench.worker.batches import count_parameters, endless, is_token_ids, shapes
from pytest_hwbench.worker.clock import Step, StepClock
from pytest_hwbench.worker.protocol import Facts, Job

_MOST_TOKENS = 100_000


def generate(generation: Generation, job: Job, backend: Backend, clock: StepClock) -> None:
    """Answer prompts for as long as the clock returns. Each rank has a whole model of its own."""
    case, count = job.case, generation.new_tokens
    if type(count) is not int or not 2 <= count <= _MOST_TOKENS:
        raise HwbenchError(
            f"Generation.new_tokens must be from 2 to {_MOST_TOKENS:,}, not {count!r}"
        )
    if case.layout != Layout():
        raise HwbenchError("a Generation is not split over ranks: drop the marker's layout")
    size = count_parameters(generation.model.parameters())
    model = generation.model.to(backend.device).eval()
    dtype = getattr(torch, NUMBER_FORMATS[case.precision].dtype)
    for parameter in model.parameters():  # Buffers, such as rotary frequencies, keep their type.
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)
    model = backend.compile(model) if case.compile else model
    next_token = generation.next_token or _greedy
    prompts = map(_token_ids, endless(generation.prompts))
    first = next(prompts)
    # The new tokens are part of the work, so two sides with different numbers don't compare.
    sizes = shapes({"prompts": first}) | {"new_tokens": [count]}
    clock.start(replace(size, input_shapes=sizes), Facts(notes=notes_of(generation)))
    with torch.no_grad():
        for prompt in chain([first], prompts):
            marks = [backend.mark()]
            tokens, state = backend.move(prompt), None
            for _ in range(count):
                tokens, state = next_token(model, tokens, state)
                if not backend.has_device_clock:
                    backend.wait()
                marks.append(backend.mark())
            del state
            clock.tick(Step(samples=len(prompt), tokens=len(prompt) * count, token_marks=marks))


def _token_ids(batch: Any) -> torch.Tensor:
    ids: Any = batch.get("input_ids") if isinstance(batch, Mapping) else batch
    if not is_token_ids(ids):
        got = f"{ids.dtype} {tuple(ids.shape)}" if torch.is_tensor(ids) else type(batch).__name__
        raise HwbenchError(
            f"Generation.prompts must give integer tensors of shape (batch, length), not {got}"
        )
    return cast(torch.Tensor, ids)


def _greedy(model: Any, tokens: torch.Tensor, state: Any) -> tuple[torch.Tensor, Any]:
    output = model(input_ids=tokens, use_cache=True, logits_to_keep=1, **(state or {}))
    name = "cache" if "cache" in output else "past_key_values"  # transformers has renamed it.
    return output.logits[:, -1:].argmax(-1), {name: output[name]}
