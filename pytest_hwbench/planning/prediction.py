"""What a count suggests for a card: a step's time and its range, its cost, and whether it fits."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pytest_hwbench.hardware.catalogue import card_name, known_cards, price_of
from pytest_hwbench.planning.step_time import (
    CARDS_IN_A_NODE,
    Model,
    Step,
    Times,
    fitted,
    is_collective,
    kind_on,
    precision_on,
)
from pytest_hwbench.records.counts import Bound, CardEstimate, Count, Prediction
from pytest_hwbench.records.profile import Counts, Kernel
from pytest_hwbench.records.results import CaseResult
from pytest_hwbench.registry.devices import CONTEXT_BYTES, Card
from pytest_hwbench.registry.metrics import KERNEL_LAUNCHES, PEAK_MEMORY
from pytest_hwbench.worker.protocol import RankCounts

_UNMEASURED_ERROR = math.log(2)
"""What nothing was measured of may take half the predicted time, or twice it."""
_LEAST_SHARE = 0.05
"""Of the step. A doubt about less widens the range, and is not named."""
_BORROWED_KINDS = ("efficient attention", "flex attention")
"""They are given the constants of other kernels."""

# An assumption, which no real card has checked.
_USABLE_SHARE = 0.93
"""The driver keeps some memory, and the allocator's blocks are never all full."""


def predict(
    kernels: Sequence[Kernel],
    launches: float,
    name: str,
    card: Card,
    facts: Mapping[str, Any] = {},
) -> Prediction:
    """`facts` take the place of what was fitted, to check a fit that has left some of it out."""
    known = fitted() | dict(facts)
    times = Model([Step(kernels, launches, card)]).times(known["constants"])
    seconds = float(times.seconds[0])
    doubts = _doubts(kernels, times, name, card, known["evidence"])
    errors = [
        share * (known["error"]["other card"] if name in text else _UNMEASURED_ERROR)
        for text, share in doubts.items()
    ]
    spread = math.exp(math.hypot(known["error"]["other model"], *errors))
    return Prediction(
        card=name,
        step_seconds=float(f"{seconds:.4g}"),
        low=float(f"{seconds / spread:.4g}"),
        high=float(f"{seconds * spread:.4g}"),
        doubts=[x for x in sorted(doubts, key=lambda x: -doubts[x]) if doubts[x] >= _LEAST_SHARE],
    )


def _doubts(
    kernels: Sequence[Kernel], times: Times, name: str, card: Card, evidence: Sequence[str]
) -> dict[str, float]:
    """What the measurements don't cover, with its share of the step."""
    seconds, on_card = float(times.seconds[0]) or 1, float(times.of_kernels.sum()) or 1
    # These are the shares by which the step would grow with the host's time, and with the card's.
    on_host = (float(times.host[0]) / seconds) ** 4
    found = {"it waits for the host's launches, whose speed depends on the CPU": on_host}
    for kernel, each in zip(kernels, times.of_kernels, strict=True):
        if text := next(_unmeasured(kernel, name, card, evidence), None):
            found[text] = found.get(text, 0) + (1 - on_host) * float(each) / on_card
    return found


def _unmeasured(kernel: Kernel, name: str, card: Card, evidence: Sequence[str]) -> Iterator[str]:
    precision, family = precision_on(kernel, card), card.family if name in known_cards() else ""
    if is_collective(kernel):
        if kernel.shape[0] > CARDS_IN_A_NODE:
            yield "the network between nodes is taken to carry 1,600 Gb/s"
        if f"link/{family}" not in evidence or card.link_gb_per_second < 100:
            yield "no collective was measured over this card's links"
        return
    if (
        kernel.kind.startswith(_BORROWED_KINDS)
        or f"traffic/{kind_on(kernel, card)}" not in evidence
    ):
        yield f"no kernel of the kind `{kernel.kind}` was measured"
    if f"bandwidth/{family}" not in evidence:
        yield f"nothing was measured on {name} or its like"
    if kernel.flops and f"peak/{family} {precision}" not in evidence:
        kind = "half precision" if precision == "half" else precision
        yield f"no arithmetic in {kind} was measured on {name} or its like"


def predict_count(count: Count, name: str, card: Card, price: float | None = None) -> Prediction:
    counts = count.counts
    prediction = predict(counts.kernels, counts.totals[KERNEL_LAUNCHES], name, card)
    doubts = [f"it leaves out the arithmetic of {x}" for x in counts.not_counted[:3]]
    hours = prediction.step_seconds / 3600 * count.settings.layout.group_size
    cost = price * hours / count.samples * 1e6 if price and count.samples else None
    return prediction.model_copy(
        update={"doubts": [*doubts, *prediction.doubts], "cost_per_million_samples": cost}
    )


def with_predictions(
    case: CaseResult,
    card: Card | None = None,
    prices: Mapping[str, float] = {},
    timed_seconds: float | None = None,
) -> CaseResult:
    """`timed_seconds` is a step of the same case, as it was measured on that card."""
    count = case.count
    name = count.key.hardware.device if count else ""
    card = card or known_cards().get(name)
    if not (count and card and count.simulated and count.counts.kernels):
        return case
    before = case.comparison and case.comparison.reference_count
    beside = {
        "reference_seconds": before
        and (predict_count(before, name, card).step_seconds if before.counts.kernels else None),
        "timed_seconds": timed_seconds,
    }
    priced = {card_name(given): price for given, price in prices.items() if given}
    return case.model_copy(
        update={
            "prediction": predict_count(count, name, card, price_of(prices, name)).model_copy(
                update=beside
            ),
            "priced_cards": [
                predict_count(count, other, known_cards()[other], price)
                for other, price in priced.items()
            ],
        }
    )


def days_range(prediction: Prediction, days: float | None) -> str:
    """What a plan says of a speed that was predicted."""
    unit, whole = ("days", days) if days else ("s a step", prediction.step_seconds)
    low, high = (whole * x / prediction.step_seconds for x in (prediction.low, prediction.high))
    text = f"the speed is a prediction, and its range is {low:.3g} to {high:.3g} {unit}"
    return "; ".join([text, *prediction.doubts])


def estimate(
    counts: Counts, memory: RankCounts, name: str, card: Card, *, world_size: int, batch: int | None
) -> CardEstimate:
    step = Step(counts.kernels, counts.totals[KERNEL_LAUNCHES], card)
    times = Model([step]).times(fitted()["constants"])
    seconds: dict[Bound, float] = {
        "arithmetic": times.arithmetic[0],
        "memory traffic": times.traffic[0],
        "communication": times.communication[0],
    }
    waits_for_host = times.host[0] > sum(seconds.values())
    bound = "launches" if waits_for_host else max(seconds, key=lambda each: seconds[each])
    seconds["launches"] = times.host[0]
    room = int(_USABLE_SHARE * (card.memory_gib << 30)) - CONTEXT_BYTES * min(world_size, 2)
    return CardEstimate(
        card=name,
        bound=bound,
        shares={k: round(max(0, v) / (times.seconds[0] or 1), 3) for k, v in seconds.items()},
        usable_bytes=max(0, room),
        fits=counts.totals[PEAK_MEMORY] <= room,
        largest_batch=batch and _largest_batch(memory, batch, room),
    )


def _largest_batch(counts: RankCounts, batch: int, room: int) -> int | None:
    if not counts.activation_bytes:
        return None
    fixed, peak = counts.bytes_beside_activations, counts.totals[PEAK_MEMORY]
    if peak > room and fixed + counts.activation_bytes <= room:
        fixed = int(peak - counts.activation_bytes)  # The peak comes at another moment.
    largest = max(0, batch * (room - fixed) // counts.activation_bytes)
    return max(largest, batch) if peak <= room else min(largest, batch - 1)
