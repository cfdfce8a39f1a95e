"""From counted work to estimates for a card: what bounds the step, and which batch would fit."""

from pytest_hwbench.records.counts import Bound, CardEstimate
from pytest_hwbench.registry.devices import Card
from pytest_hwbench.registry.metrics import BYTES_MOVED, FLOPS, KERNEL_LAUNCHES, PEAK_MEMORY
from pytest_hwbench.worker.protocol import RankCounts

# Assumptions, which no real card has checked.
_LAUNCH_SECONDS = 1e-5
"""What Python, the dispatcher and the driver spend on one launch."""
_USABLE_SHARE = 0.93
"""The driver keeps some memory, and the allocator's blocks are never all full."""
_CONTEXT_BYTES = 2**29
"""A CUDA context's, and as much again for NCCL's buffers."""


def estimate(
    counts: RankCounts, name: str, card: Card, *, precision: str, world_size: int, batch: int | None
) -> CardEstimate:
    """Each operator takes the longer of its arithmetic and its traffic, at the card's peaks."""
    half = card.half_tflops * 1e12
    single = card.peak_flops("tf32" if precision == "tf32" else "fp32") or half
    seconds: dict[Bound, float] = {"arithmetic": 0, "memory traffic": 0}
    for site in counts.sites:
        arithmetic = site.counts.get(FLOPS, 0) / (half if site.half else single)
        traffic = site.counts.get(BYTES_MOVED, 0) / (card.gb_per_second * 1e9)
        seconds["arithmetic" if arithmetic > traffic else "memory traffic"] += max(
            arithmetic, traffic
        )
    on_card, on_host = sum(seconds.values()), counts.totals[KERNEL_LAUNCHES] * _LAUNCH_SECONDS
    bound = "launches" if on_host > on_card else max(seconds, key=lambda each: seconds[each])
    seconds["launches"] = on_host
    room = int(_USABLE_SHARE * (card.memory_gib << 30)) - _CONTEXT_BYTES * min(world_size, 2)
    return CardEstimate(
        card=name,
        bound=bound,
        shares={k: round(v / (max(on_card, on_host) or 1), 3) for k, v in seconds.items()},
        usable_bytes=max(0, room),
        fits=counts.totals[PEAK_MEMORY] <= room,
        largest_batch=batch and _largest_batch(counts, batch, room),
    )


def _largest_batch(counts: RankCounts, batch: int, room: int) -> int | None:
    if not counts.activation_bytes:
        return None
    fixed, peak = counts.bytes_beside_activations, counts.totals[PEAK_MEMORY]
    if peak > room and fixed + counts.activation_bytes <= room:
        fixed = int(peak - counts.activation_bytes)  # The peak comes at another moment.
    largest = max(0, batch * (room - fixed) // counts.activation_bytes)
    return max(largest, batch) if peak <= room else min(largest, batch - 1)
