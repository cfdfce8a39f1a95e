"""The `neuron` process group: gloo, on the same memory."""

import os

import torch
from torch import distributed
from torch._C._distributed_c10d import _create_work_from_future
from torch.utils._pytree import tree_map

from pytest_hwbench.hardware.cores import parse_list
from torch_neuronx import runtime
from torch_neuronx.device import to_host


def _done(result):
    future = torch.futures.Future()
    future.set_result(result)
    return _create_work_from_future(future)


def _through_gloo(name):
    def collective(self, *arguments):
        getattr(self.gloo, name)(*tree_map(to_host, arguments)).wait()
        return _done(arguments[0])

    return collective


def _take_a_core():
    assert runtime.opened_by is None, "the runtime was opened before the group was formed"
    cores = list(parse_list(os.environ["NEURON_RT_VISIBLE_CORES"]))
    os.environ["NEURON_RT_VISIBLE_CORES"] = str(cores[int(os.environ["LOCAL_RANK"])])
    if os.environ.get("NEURON_NUMA_PIN") != "0":
        os.sched_setaffinity(0, range(os.cpu_count()))


class Group(distributed.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        if not distributed.is_initialized():
            _take_a_core()
        super().__init__(rank, size)
        self.gloo = distributed.ProcessGroupGloo(store, rank, size, timeout)

    def getBackendName(self):
        return "neuron"

    def getGroupName(self):
        return distributed.distributed_c10d._world.pg_names[self]

    def setGroupName(self, name):
        pass

    def barrier(self, opts=None):
        self.gloo.barrier().wait()
        return _done([])

    allreduce, broadcast, allgather = map(_through_gloo, ("allreduce", "broadcast", "allgather"))
    all_gather_single = _through_gloo("_allgather_base")
    reduce_scatter_single = _through_gloo("_reduce_scatter_base")


def install():
    distributed.Backend.register_backend("neuron", Group, devices=["neuron"])
