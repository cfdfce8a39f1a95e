"""The kernels of the models that were measured. It runs on a simulated card, and needs timm.

Each step is built as the folder's README says that it was timed. It reads a JSON list of recipes
on its standard input, and prints a line of JSON for each one that can still be built.
"""

import json
import sys
import warnings
from collections.abc import Callable
from dataclasses import asdict
from itertools import groupby
from typing import Any

import timm
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import GPT2Config, GPT2LMHeadModel

from pytest_hwbench.worker.counting import arithmetic
from pytest_hwbench.worker.counting.kernels import kernels, precision_of
from pytest_hwbench.worker.counting.operators import Call
from pytest_hwbench.worker.counting.tally import Tally


class Tracer(TorchDispatchMode):
    """The counter's own rules, without its search for each operator's line, which is slow."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tally = Tally()

    def __torch_dispatch__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        call = Call(function, arguments, keywords or {})
        call.run()
        if call.operator.works and any(x.is_cuda for x in [*call.inputs, *call.made]):
            products = arithmetic.products(call, lambda _: None) or []
            precision = precision_of(call.factor, call.operator.name) if products else ""
            self.tally.kernels.update(kernels(call, products, precision, call.bytes_moved()))
        return call.result


def _timm_model(recipe: dict[str, Any]) -> torch.nn.Module | None:
    if not timm.is_model(recipe["model"]):
        return None
    timm.layers.set_fused_attn(not recipe["trains"])
    model: torch.nn.Module = timm.create_model(recipe["model"]).cuda()
    millions = sum(x.numel() for x in model.parameters()) / 1e6
    return model if abs(millions / recipe["millions"] - 1) < 0.01 else None


def _timm_step(model: torch.nn.Module, recipe: dict[str, Any]) -> Callable[[], None]:
    layout = torch.channels_last if recipe["channels_last"] else torch.contiguous_format
    model.to(memory_format=layout).train(recipe["trains"])
    side, batch = recipe["image_size"], recipe["batch"]
    images = torch.empty(batch, 3, side, side, memory_format=layout)
    labels = torch.zeros(batch, dtype=torch.long)
    optimizer = torch.optim.SGD(
        model.parameters(), momentum=0.9, nesterov=True, weight_decay=1e-4, foreach=False
    )
    optimizer.zero_grad()
    for parameter in model.parameters() if recipe["trains"] else ():
        optimizer.state[parameter]["momentum_buffer"] = torch.empty_like(parameter)

    def step() -> None:
        with torch.autocast("cuda"), torch.set_grad_enabled(recipe["trains"]):
            output = model(images)
            if recipe["trains"]:
                logits = output[0] if isinstance(output, tuple) else output
                loss = torch.nn.functional.cross_entropy(logits, labels)
        if recipe["trains"]:
            loss.backward()
            optimizer.step()

    return step


def _gpt_model(recipe: dict[str, Any]) -> torch.nn.Module:
    config = GPT2Config(**recipe["config"] | {"attn_implementation": "eager"})
    return GPT2LMHeadModel(config)


def _gpt_step(model: torch.nn.Module, recipe: dict[str, Any]) -> Callable[[], None]:
    model.train(recipe["trains"])
    ids = torch.zeros(recipe["batch"], recipe["seq_len"], dtype=torch.long)
    for parameter in model.parameters():
        parameter.grad = torch.empty_like(parameter)

    def step() -> None:
        with torch.set_grad_enabled(recipe["trains"]):
            logits = model(ids, use_cache=False).logits
        if recipe["trains"]:
            logits.backward(torch.empty_like(logits))

    return step


def main() -> None:
    warnings.simplefilter("ignore")
    recipes = sorted(json.load(sys.stdin), key=lambda x: (x["model"], x["trains"]))
    for _, same_model in groupby(recipes, lambda x: (x["model"], x["trains"])):
        group = list(same_model)
        build, prepare = (
            (_gpt_model, _gpt_step) if "config" in group[0] else (_timm_model, _timm_step)
        )
        with torch.device("cuda"):
            model = build(group[0])
        for recipe in group:
            found = None
            if model is not None:
                with torch.device("cuda"):
                    step = prepare(model, recipe)
                with Tracer() as tracer:
                    step()
                found = list(map(asdict, tracer.tally.by_kernel(1)))
            print(json.dumps({"recipe": recipe, "kernels": found}), flush=True)


if __name__ == "__main__":
    main()
