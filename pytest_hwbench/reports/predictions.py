"""A prediction in words. Each use of one says that it is a prediction."""

from collections.abc import Iterator

from pytest_hwbench.records.counts import Prediction
from pytest_hwbench.records.results import CaseResult
from pytest_hwbench.reports.tables import Row
from pytest_hwbench.reports.wording import dollars, signed
from pytest_hwbench.units import quantity

PREDICTED = "predicted"


def predicted(case: CaseResult) -> Iterator[tuple[str, str]]:
    """With their labels."""
    prediction, count = case.prediction, case.count
    if not (prediction and count):
        return
    seconds, before = prediction.step_seconds, prediction.reference_seconds
    reference = case.comparison.reference_count if case.comparison else None
    if before and reference and case.verdict in ("regressed", "work-changed"):
        text = f"the change should take a step from {rough(before)} to {rough(seconds)}"
        text += f" ({signed(seconds / before - 1)})"
        if count.samples and reference.samples and count.samples != reference.samples:
            per_sample = seconds / count.samples / (before / reference.samples) - 1
            text += f", which is {signed(per_sample)} for each sample"
        yield PREDICTED, text
    text = f"a step takes about {rough(seconds)} on {prediction.card} ({span(prediction)})"
    if cost := prediction.cost_per_million_samples:
        text += f", or {dollars(cost)} for a million samples"
    if timed := prediction.timed_seconds:
        text += f"; that is {signed(seconds / timed - 1)} off its timed baseline, {rough(timed)}"
    if prediction.doubts:
        text += f"; the range is wider, since {', and '.join(prediction.doubts)}"
    yield PREDICTED, text


def span(prediction: Prediction) -> str:
    return f"{rough(prediction.low)} to {rough(prediction.high)}"


def cost_rows(case: CaseResult) -> list[Row]:
    return [
        {
            "card": each.card,
            "step": rough(each.step_seconds),
            "range": span(each),
            "a million samples": dollars(each.cost_per_million_samples or 0),
            "wider, since": next(iter(each.doubts), None),
        }
        for each in case.priced_cards
    ]


def rough(seconds: float) -> str:
    return quantity("s", float(f"{seconds:.3g}"))
