"""The rounds of `hwbench health`, made of the hardware's own operations.

This runs inside a worker, so it may import only the standard library, torch and the workloads.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

from pytest_hwbench.case import Case, Operation
from pytest_hwbench.worker.protocol import Check, Checks
from pytest_hwbench.workloads import hardware

_MESSAGE_BYTES = {"small": (2**12, 2**16, 2**22), "full": (2**16, 2**22, 2**29)}
"""It takes hundreds of MiB to fill an NVLink."""


def build(case: Case, what: str, **arguments: Any) -> Checks:
    """One function for all the kinds of round, so that they share a fork server."""
    kinds: dict[str, Callable[..., Checks]]
    kinds = {"device": _device, "host": _host, "storage": _storage, "link": _link}
    return kinds[what](case, **arguments)


def _device(case: Case, precisions: list[Any], rounds: int, load_seconds: float) -> Checks:
    checks = {}
    for precision in precisions:
        product = hardware.matrix_product(replace(case, precision=precision))
        checks[f"matrix_product_{precision}"] = Check(product, precision)
    checks["memory_bandwidth"] = Check(hardware.memory_bandwidth(case))
    if case.traits.is_accelerator:
        for direction in ("to_device", "to_host"):
            checks[f"copy_{direction}"] = Check(hardware.host_copy(case, direction=direction))
    checks["launches"] = Check(hardware.launch_latency(case), launches=hardware.LAUNCHES)
    checks["answers"] = Check(hardware.right_answers(case), precisions[-1], calls=1)
    load = f"matrix_product_{precisions[-1]}" if load_seconds else None
    return Checks(checks, load, rounds, load_seconds)


def _host(case: Case, partners: list[list[int | None]]) -> Checks:
    """`partners` has, for each round of pairs, each rank's partner."""
    sizes, ranks = _MESSAGE_BYTES[case.scale], case.world_size
    checks = {}
    for kind in hardware.BUS_FACTORS:
        for length, size in zip(("short", "medium", "long"), sizes, strict=True):
            size -= size % (4 * ranks)
            moved = hardware.bus_bytes(kind, size, ranks)
            checks[f"{kind}_{length}"] = _on_buffers(partial(_collective, kind, ranks), size, moved)
    for index, paired in enumerate(partners):
        exchange = partial(_exchange, paired[case.rank])
        checks[f"link_{index}"] = _on_buffers(exchange, sizes[-1], sizes[-1])
    return Checks(checks)


def _link(case: Case) -> Checks:
    """Each device of one host in turn, with the one in the same place of the other."""
    from torch import distributed

    size, count = _MESSAGE_BYTES[case.scale][-1], case.local_world_size
    pairs = [[index, count + index] for index in range(count)]
    groups: list[Any] = [distributed.new_group(pair) if count > 1 else None for pair in pairs]

    def reduce(index: int, whole: Any, _: Any) -> None:
        if case.rank in pairs[index]:
            distributed.all_reduce(whole, group=groups[index])

    return Checks({f"pair_{n}": _on_buffers(partial(reduce, n), size, size) for n in range(count)})


def _on_buffers(send: Callable[[Any, Any], Any], size: int, moved: float) -> Check:
    import torch

    def run(like: Any) -> Any:
        return send(*_buffers(size, like.device))

    return Check(Operation(run=run, inputs=torch.ones(1), bytes=moved), calls=2)


@cache
def _buffers(size: int, device: Any) -> list[Any]:
    """All the checks of one size share these, which are never on the host."""
    import torch

    return [torch.zeros(size // 4, device=device) for _ in range(2)]


def _collective(kind: str, ranks: int, whole: Any, other: Any) -> None:
    call, arguments = hardware.collective_call(kind, whole, other, len(whole) // ranks)
    call(*arguments)


def _exchange(partner: int | None, sent: Any, received: Any) -> None:
    from torch.distributed import P2POp, batch_isend_irecv, irecv, isend

    if partner is not None:
        both = [P2POp(isend, sent, partner), P2POp(irecv, received, partner)]
        for request in batch_isend_irecv(both):
            request.wait()


def _storage(case: Case) -> Checks:
    small = replace(case, scale="small")
    checks = {
        "read_data": Check(hardware.read_data(small), calls=1),
        "write_checkpoint": Check(hardware.write_checkpoint(small), calls=1),
    }
    return Checks(checks)
