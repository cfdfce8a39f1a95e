"""Take torch's own samples of every operator through the counter, on a simulated card.

It prints a line of JSON for each operator, with the FLOPs that were counted and those that the
simulated cuBLAS was asked for. A crash ends it, and the simulator names the operator.
"""

import ctypes
import gc
import itertools
import json
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import _disable_current_modes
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


def check(counter, info, samples):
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

job = Job(case=Case(device="a100"), factory=None, counted=True)
with torch.backends.__allow_nonbracketed_mutation():  # torch's test library has frozen the flags.
    counter = WorkCounter(job, CudaBackend(job))
for info in op_db:
    if info.supports_dtype(torch.float32, "cpu") and info.name in (sys.argv[1:] or [info.name]):
        gc.freeze()
        with _disable_current_modes():
            made = info.sample_inputs("cpu", torch.float32, requires_grad=info.supports_autograd)
            samples = list(itertools.islice(made, SAMPLES))
        print(json.dumps(check(counter, info, samples)), flush=True)
