"""Take torch's own samples of every operator through the counter, on a simulated card.

It prints a line of JSON for each operator, with the FLOPs that were counted and those that the
simulated cuBLAS was asked for.
"""

import ctypes
import gc
import itertools
import json
import os
import sys
import warnings

import torch
import torch._inductor.runtime.triton_heuristics  # Once, and not in each fork.
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

from pytest_hwbench import Case
from pytest_hwbench.devices.cuda.backend import CudaBackend
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.worker.counting.counter import WorkCounter
from pytest_hwbench.worker.protocol import Job

SAMPLES = 12


def run(info, sample):
    def to_card(tensor):
        return tensor.detach().cuda().requires_grad_(tensor.requires_grad)

    given = tree_map_only(torch.Tensor, to_card, (sample.input, sample.args, sample.kwargs))
    results = tree_leaves(info.op(given[0], *given[1], **given[2]))
    wanted = [x for x in results if isinstance(x, torch.Tensor) and x.requires_grad]
    if wanted and info.supports_autograd:
        torch.autograd.backward(wanted, list(map(torch.ones_like, wanted)))


def check(info, samples):
    job = Job(case=Case(device="a100"), factory=None, simulated=True)
    counter = WorkCounter(job, CudaBackend(job))
    asked = ctypes.c_double.in_dll(ctypes.CDLL(None), "hwbench_products")
    found = {"operator": info.full_name, "counted": [], "asked": [], "named": [], "errors": []}
    for sample in samples:
        counter.begin()
        before, counter.values.refusal = asked.value, None
        try:
            run(info, sample)
        except Exception as error:
            found["errors"].append([isinstance(error, HwbenchError), str(error)[-160:]])
            continue
        counts = counter.finish(1, compiled=False)
        found["named"] += counts.not_counted
        if not counts.not_counted and asked.value > before:
            found["counted"].append(counts.totals["flops"])
            found["asked"].append(2 * (asked.value - before))
    return found


warnings.simplefilter("ignore")
torch.set_num_threads(1)

gc.freeze()
for info in op_db:
    if not info.supports_dtype(torch.float32, "cpu") or info.name not in (
        sys.argv[1:] or [info.name]
    ):
        continue
    if child := os.fork():
        if os.waitpid(child, 0)[1]:
            print(json.dumps({"operator": info.full_name, "crashed": True}), flush=True)
        continue
    made = info.sample_inputs("cpu", torch.float32, requires_grad=info.supports_autograd)
    print(json.dumps(check(info, list(itertools.islice(made, SAMPLES)))), flush=True)
    os._exit(0)
