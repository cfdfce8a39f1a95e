"""Fixed work that shows how fast the machine is, run in processes that load no project code.

Stored baselines hold these timings: a probe whose work changes needs a new name.
"""

import time
from collections.abc import Callable

import torch

from pytest_hwbench.case import Case
from pytest_hwbench.worker.backends import Backend
from pytest_hwbench.worker.protocol import Channel


def serve_probes(case: Case, backend: Backend, channel: Channel) -> None:
    """Time every probe once a turn."""
    probes = _build(case, backend)
    for probe in probes.values():
        probe()
    channel.send("ready")
    while channel.next_turn():
        seconds = {}
        for name, probe in probes.items():
            if case.world_size > 1:
                torch.distributed.barrier()
            backend.synchronize()
            start = time.perf_counter()
            probe()
            backend.synchronize()
            seconds[name] = time.perf_counter() - start
        channel.send("turn", seconds=seconds)


def _build(case: Case, backend: Backend) -> dict[str, Callable[[], object]]:
    device, side = backend.device, backend.probe_matrix_side
    half = device.type != "cpu" and case.precision in ("fp16", "bf16")
    # Random values, since a GPU draws less power on constant ones and so throttles later.
    matrix = torch.randn(side, side, device=device, dtype=torch.float16 if half else None)
    product = torch.empty_like(matrix)
    sweep = torch.zeros(backend.probe_sweep_bytes // 4, device=device)
    tiny = torch.zeros(4, device=device)
    message = sweep[: len(sweep) // 16]

    def repeat(count: int, operation: Callable[[], object]) -> Callable[[], None]:
        def probe() -> None:
            for _ in range(count):
                operation()

        return probe

    probes: dict[str, Callable[[], object]] = {
        "compute": repeat(16, lambda: torch.mm(matrix, matrix, out=product)),
        "memory": repeat(1, lambda: sweep.neg_()),
        "dispatch": repeat(1000, lambda: tiny.add(1)),
    }
    if case.world_size > 1:
        probes["all_reduce"] = repeat(1, lambda: torch.distributed.all_reduce(message))
    return probes
