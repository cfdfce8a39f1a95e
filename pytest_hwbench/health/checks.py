"""The rounds of `hwbench health`, made of the hardware's own operations.

This runs inside a worker, so it may import only the standard library, torch and the workloads.
"""

from dataclasses import replace
from typing import Any

from pytest_hwbench.case import Case, Operation
from pytest_hwbench.worker.protocol import Check, Checks
from pytest_hwbench.workloads import hardware

_MESSAGE_BYTES = {"small": (2**12, 2**16, 2**22), "full": (2**16, 2**22, 2**26)}


def build(case: Case, what: str, **arguments: Any) -> Checks:
    """One function for all the kinds of round, so that they share a fork server."""
    kinds: dict[str, Any] = {"device": _device, "host": _host, "storage": _storage, "link": _link}
    return Checks(kinds[what](case, **arguments))


def _device(case: Case, precisions: list[Any]) -> dict[str, Check]:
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
    return checks


def _host(case: Case, partners: list[list[int | None]]) -> dict[str, Check]:
    """`partners` has, for each round of pairs, each rank's partner."""
    sizes = _MESSAGE_BYTES[case.scale]
    checks = {}
    if case.world_size > 1:
        for kind in hardware.BUS_FACTORS:
            for length, size in zip(("short", "medium", "long"), sizes, strict=True):
                collective = hardware.collective(case, kind=kind, size=size)
                checks[f"{kind}_{length}"] = Check(collective, calls=2)
    for index, paired in enumerate(partners):
        checks[f"link_{index}"] = Check(_exchange(paired[case.rank], sizes[-1]), calls=2)
    return checks


def _link(case: Case) -> dict[str, Check]:
    size = _MESSAGE_BYTES[case.scale][-1]
    return {"all_reduce": Check(hardware.collective(case, size=size), calls=1)}


def _storage(case: Case) -> dict[str, Check]:
    small = replace(case, scale="small")
    return {
        "read_data": Check(hardware.read_data(small), calls=1),
        "write_checkpoint": Check(hardware.write_checkpoint(small), calls=1),
    }


def _exchange(partner: int | None, size: int) -> Operation:
    import torch
    from torch.distributed import P2POp, batch_isend_irecv, irecv, isend

    def exchange(sent: Any, received: Any) -> None:
        if partner is not None:
            both = [P2POp(isend, sent, partner), P2POp(irecv, received, partner)]
            for request in batch_isend_irecv(both):
                request.wait()

    return Operation(run=exchange, inputs=[torch.zeros(size // 4) for _ in range(2)], bytes=size)
