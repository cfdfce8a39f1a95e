"""Take two steps of the suite's GPU cases on simulated cards, and print each one's peak or error.

    python suite_memory.py BENCHMARKS CARDS [PYTEST_OPTION ...]

CARDS are those of the simulated machine, as --hw-simulate lists them, from the least memory up.
Only rank 0 runs, since a simulated collective does not wait for the others.
"""

import json
import operator
import os
import sys
import traceback
import warnings
from dataclasses import replace
from functools import cached_property

import pytest
import torch

from pytest_hwbench import Evaluation, Generation
from pytest_hwbench.devices.cuda.backend import CudaBackend
from pytest_hwbench.options import Options
from pytest_hwbench.planning.models import least_bytes_per_device
from pytest_hwbench.plugin.matrix import parameters_of
from pytest_hwbench.simulator.gpus import parse_gpus
from pytest_hwbench.tasks.evaluation import evaluate
from pytest_hwbench.tasks.generation import generate
from pytest_hwbench.tasks.training import train
from pytest_hwbench.worker.preload import preload
from pytest_hwbench.worker.protocol import Factory, Job


class Call:
    """Stands where the fixture does, and notes what a benchmark asks of it."""

    def __init__(self, item):
        self.name = item.name
        self.case = parameters_of(item).case(Options(root=item.config.rootpath))
        self.memory_gib = parameters_of(item).memory_gib
        item.function(self)

    def __call__(self, factory, **arguments):
        self.factory, self.arguments = factory, arguments

    @cached_property
    def work(self):
        """Cases that agree in this differ only in their card, their size or torch.compile."""
        case = self.case
        shape = case.shape and replace(case.shape, layers=1, seq_length=1)
        layout = replace(case.layout, accumulation=min(2, case.layout.accumulation))
        sharded_over = case.world_size if layout.id else None
        return repr([self.factory, self.arguments, case.precision, shape, layout, sharded_over])

    def covers(self, other):
        """Whether the other case must fit if this one does."""

        def demands(call):
            case = call.case
            shape = [case.shape.layers, case.shape.seq_length] if case.shape else []
            return -call.card, case.world_size, case.batch_size, *shape

        return self.work == other.work and all(map(operator.ge, demands(self), demands(other)))


class Collector:
    def pytest_collection_finish(self, session):
        self.calls = [Call(item) for item in session.items]


class TwoSteps:
    """A step clock. The second step is the first to run beside the optimizer's state."""

    profiler = None

    def start(self, *_):
        self.steps = 0

    def tick(self, step):
        self.steps += 1
        if self.steps == 2:
            raise StopIteration


def run(call):
    layout = replace(call.case.layout, accumulation=min(2, call.case.layout.accumulation))
    case = replace(call.case, compile=False, layout=layout)
    job = Job(case=case, factory=None, scored=False)
    backend = CudaBackend(job)
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(case.world_size))
    if case.world_size > 1 or case.layout.engine == "deepspeed":
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group(
            "nccl", store=store, rank=0, world_size=case.world_size, device_id=backend.device
        )
    built = call.factory(case, **call.arguments)
    try:
        if isinstance(built, Evaluation):
            evaluate(built, job, backend, TwoSteps())
        elif isinstance(built, Generation):
            generate(replace(built, new_tokens=2), job, backend, TwoSteps())
        else:
            train(built, job, backend, TwoSteps())
    except StopIteration:
        return {"peak_gib": torch.cuda.max_memory_reserved() / 2**30}


def report(call):
    """Run a case in a process of its own."""
    if child := os.fork():
        return os.waitpid(child, 0)[1]
    os.environ["CUDA_VISIBLE_DEVICES"] = str(call.card)
    try:
        found = run(call)
    except BaseException:
        found = {"error": traceback.format_exc()[-1500:]}
    print(
        json.dumps({"case": call.name, "card": call.card, **found}),
        flush=True,
    )
    os._exit(0)


def smallest_card(call, cards):
    """Return the index of the smallest card on which the gate would start a case, or None."""
    case = call.case
    needed = (call.memory_gib or 0) << 30
    if case.shape:
        sizes = case.layout, case.world_size, case.batch_size, case.precision
        needed = max(needed, least_bytes_per_device(case.shape, *sizes))
    fitting = [n for n, card in enumerate(cards) if card.family == case.device]
    return next((n for n in fitting if cards[n].memory_gib << 30 >= needed), None)


def main(folder, cards, *selection):
    cards = [gpu.card for gpu in parse_gpus(cards)]
    collector = Collector()
    marks = f"({' or '.join(card.family for card in cards)}) and not health"
    options = ["--collect-only", "-p", "no:terminal", "-p", "no:cacheprovider", *selection]
    assert pytest.main([folder, "-m", marks, *options], [collector]) == 0
    for call in collector.calls:
        call.card = smallest_card(call, cards)
    hardest = []
    for call in collector.calls:
        if call.card is not None and not any(other.covers(call) for other in hardest):
            hardest = [*(other for other in hardest if not call.covers(other)), call]

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: F401 - once, and not in each fork

    for call in hardest:
        module = sys.modules[call.factory.__module__]
        preload(Factory(module=module.__name__, name=call.factory.__name__, file=module.__file__))
    # Drawing the weights would take most of the time, and the card never sees their values.
    for name in ("normal_", "uniform_", "erfinv_", "clamp_"):
        draw = getattr(torch.Tensor, name)
        setattr(
            torch.Tensor,
            name,
            lambda x, *a, draw=draw, **k: (
                x if isinstance(x, torch.nn.Parameter) else draw(x, *a, **k)
            ),
        )
    torch.nn.init._no_grad_trunc_normal_ = lambda tensor, *_, **__: tensor
    return any(map(report, hardest))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
