"""Operations that measure the hardware itself. pytest imports this, so torch comes only later."""

import functools
import hashlib
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pytest_hwbench.case import Case, Operation
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.precisions import NUMBER_FORMATS
from pytest_hwbench.recording import record
from pytest_hwbench.worker.private.paths import is_real
from pytest_hwbench.workloads.choices import chosen

BUS_FACTORS = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1, "all_to_all": 1}
"""Times (n - 1) / n, these turn bytes per second into nccl-tests' bus bandwidth."""
LAUNCHES = 100
_MIB = 2**20


def matrix_product(case: Case) -> Operation:
    """Square matrices that are large enough to reach the device's peak."""
    import torch

    half = NUMBER_FORMATS[case.precision].is_half
    side = (8192 if half else 4096) if case.scale == "full" else 384
    # Random values, since a GPU draws less power on constant ones.
    matrix = _made_once(lambda like: like.new_empty(side, side).normal_())
    return Operation(
        run=lambda like: matrix(like) @ matrix(like), inputs=torch.ones(1), flops=2 * side**3
    )


def memory_bandwidth(case: Case) -> Operation:
    """Reads and writes an array that no cache holds."""
    import torch

    size = (1024 if case.scale == "full" else 64) * _MIB
    array = _made_once(lambda like: like.new_ones(size // like.element_size()))
    return Operation(run=lambda like: array(like).neg_(), inputs=torch.ones(1), bytes=2 * size)


def host_copy(case: Case, *, direction: str = "to_device") -> Operation:
    """A copy `to_device` or `to_host`, with pinned memory where the device has it."""
    import torch

    size = (64 if case.scale == "full" else 16) * _MIB
    host = torch.zeros(size, dtype=torch.uint8, pin_memory=case.traits.pins_memory)
    copies = {"to_device": lambda x: x.copy_(host), "to_host": host.copy_}
    return Operation(run=chosen("direction", direction, copies), inputs=host, bytes=size)


def launch_latency(case: Case) -> Operation:
    """A hundred kernels that do almost nothing."""
    import torch

    def launch(tiny: Any) -> Any:
        for _ in range(LAUNCHES):
            tiny.neg_()
        return tiny

    return Operation(run=launch, inputs=torch.ones(4))


def collective(case: Case, *, kind: str = "all_reduce", size: int = 16 * _MIB) -> Operation:
    """`size` is the bytes of the whole array. The case's `bytes_per_second` is bus bandwidth."""
    import torch

    chosen("collective", kind, BUS_FACTORS)
    share = max(1, size // _item_bytes(case) // case.world_size)
    whole = torch.zeros(share * case.world_size)
    run, inputs = collective_call(kind, whole, whole.clone(), share)
    moved = bus_bytes(kind, len(whole) * _item_bytes(case), case.world_size)
    return Operation(run=run, inputs=inputs, bytes=moved)


def collective_call(kind: str, whole: Any, other: Any, share: int) -> tuple[Any, tuple[Any, ...]]:
    """A function and its arguments. `other` is as long as `whole`, and `share` is one rank's."""
    from torch import distributed

    calls: dict[str, tuple[Any, tuple[Any, ...]]] = {
        "all_reduce": (distributed.all_reduce, (whole,)),
        "all_gather": (distributed.all_gather_into_tensor, (whole, other[:share])),
        "reduce_scatter": (distributed.reduce_scatter_tensor, (other[:share], whole)),
        "all_to_all": (distributed.all_to_all_single, (whole, other)),
    }
    return calls[kind]


def bus_bytes(kind: str, size: int, ranks: int) -> float:
    """One rank's part, since a case's rate adds up its ranks, and bus bandwidth is one figure."""
    return size * BUS_FACTORS[kind] * max(1, ranks - 1) / ranks**2


def read_data(case: Case) -> Operation:
    """Reads a file past the page cache. Under `--hw-data DIR`, it is in that folder."""
    size = (256 if case.scale == "full" else 16) * _MIB
    file = _scratch_file(case)
    file.write(os.urandom(_MIB) * (size // _MIB))
    os.fsync(file.fileno())
    buffer = bytearray(4 * _MIB)

    def read() -> None:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        file.seek(0)
        while file.readinto(buffer):
            pass

    return Operation(run=read, bytes=size)


def write_checkpoint(case: Case) -> Operation:
    """`torch.save` of tensors on the device, until they are on the disk."""
    import torch

    size, file = (256 if case.scale == "full" else 16) * _MIB, _scratch_file(case)

    def write(*tensors: Any) -> None:
        file.seek(0)
        torch.save([tensor.cpu() for tensor in tensors], file)
        os.fsync(file.fileno())

    tensors = [torch.randn(size // 8 // _item_bytes(case)) for _ in range(8)]
    return Operation(run=write, inputs=tensors, bytes=size)


def sustained_load(case: Case, *, seconds: float | None = None) -> Operation:
    """Matrix products that are timed once the device is hot.

    `hot_speed` is the speed in the last third of the heating, over that in the first third.
    """
    product, heated = matrix_product(case), False
    third = (seconds or (45 if case.scale == "full" else 0.9)) / 3

    def speed(inputs: Any) -> float:
        start, calls = time.perf_counter(), 0
        while not calls or time.perf_counter() - start < third:
            product.run(*inputs)[0, 0].item()
            calls += 1
        return calls / (time.perf_counter() - start)

    def run(*inputs: Any) -> Any:
        nonlocal heated
        if not heated:
            product.run(*inputs)[0, 0].item()
            cold, _, hot = (speed(inputs) for _ in range(3))
            record("hot_speed", hot / cold)
            heated = True
        return product.run(*inputs)

    return Operation(run=run, inputs=product.inputs, flops=product.flops)


def right_answers(case: Case) -> Operation:
    """Records `wrong_answers`: how many of three tests failed in a call.

    A product of small integers must be exact. A product of fractions must equal the first call's
    bit for bit, and those of the other ranks.
    """
    import torch

    side, seeded = 1024 if case.scale == "full" else 128, torch.Generator().manual_seed(0)
    integers = torch.randint(-1, 2, (side, side), generator=seeded).float()
    fractions = torch.randint(-(2**23), 2**23, (side, side), generator=seeded) / 2**23
    # A simulated card computes nothing, so it can only agree with itself and its peers.
    exact = None if "HWBENCH_SIMULATED_GPUS" in os.environ else integers @ integers
    first: list[int] = []

    def compare(integers: Any, fractions: Any) -> None:
        whole = (integers @ integers).float().cpu()
        found = (fractions @ fractions).float().cpu()
        digest = int(hashlib.sha256(bytes(found.numpy())).hexdigest()[:6], 16)
        first[:] = first or [digest]
        faults = [exact is not None and not torch.equal(whole, exact), digest != first[0]]
        if case.world_size > 1:
            extremes = torch.tensor([digest, -digest], dtype=torch.float32).to(integers.device)
            torch.distributed.all_reduce(extremes, torch.distributed.ReduceOp.MAX)
            faults.append(extremes.cpu().sum().item() != 0)
        record("wrong_answers", sum(faults), better="lower")
        record("answer_digest", digest)

    return Operation(run=compare, inputs=(integers, fractions))


def _made_once(make: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Make a large tensor in the first call, where a small input is, and so never on the host."""
    return functools.cache(make)


def _item_bytes(case: Case) -> int:
    return 2 if NUMBER_FORMATS[case.precision].is_half else 4


def _scratch_file(case: Case) -> Any:
    """It has no name, so it is gone however the process ends."""
    if not Path(case.data).is_absolute():
        return tempfile.TemporaryFile(buffering=0)
    if not is_real(Path(case.data)):  # An overlay would put the file on another disk.
        raise HwbenchError(f"to time the disk of {case.data}, name it with --hw-writable too")
    return tempfile.TemporaryFile(buffering=0, dir=case.data)
