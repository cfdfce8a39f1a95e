"""Fit the model of a step's time to a folder of measurements, and say how far off it is.

Each figure is for models, or a card, that its fit has not seen. It needs timm.
"""

import argparse
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from pytest_hwbench.cache import cache_folder
from pytest_hwbench.diagnosis.lines import grouped
from pytest_hwbench.planning import step_time
from pytest_hwbench.planning.prediction import predict
from speed.prediction import sources
from speed.prediction.fitting import Fit
from speed.prediction.sources import Timed

_FOLDS = 5
_COVERED = 0.9
"""The share of unseen training steps that a range is made to hold."""
_CREDITS = [
    "pytorch-image-models, by Ross Wightman (Apache-2.0)",
    "NeuSight, by Lee, Phanishayee and Mahajan (MIT)",
    "llm-foundry, by MosaicML (Apache-2.0)",
    "aiconfigurator, by NVIDIA (Apache-2.0)",
    "superbenchmark, by Microsoft (MIT)",
]

Facts = dict[str, Any]


def _roofline(each: Timed) -> float:
    """Each kernel at the card's peaks, and the host at 10 microseconds a launch."""
    card, seconds = each.step.card, 0.0
    for kernel in each.step.kernels:
        if not step_time.is_collective(kernel):
            arithmetic = kernel.flops / step_time.peak_flops(kernel.precision, card)
            seconds += kernel.calls * max(arithmetic, kernel.bytes / card.gb_per_second / 1e9)
    return max(seconds, 1e-5 * each.step.launches)


def _left_out(
    fit: Fit, start: dict[str, float], fold: Callable[[Timed], Any]
) -> list[tuple[Timed, Facts, float]]:
    """Each step, with a fit that did not have its fold, and what that fit predicts."""
    found = []
    for name in sorted({fold(each) for each in fit.timed if each.family}):
        used = [fold(each) != name for each in fit.timed]
        constants = fit.constants(used, start)
        facts = {"constants": constants, "evidence": fit.evidence(constants, used)}
        rows = zip(fit.timed, fit.model.times(constants).seconds, used, strict=True)
        found += [(x, facts, seconds) for x, seconds, is_used in rows if x.family and not is_used]
    return found


def _spread(found: Sequence[tuple[Timed, Facts, float]]) -> float:
    errors = [abs(np.log(seconds / each.seconds)) for each, _, seconds in found]
    return round(float(np.quantile(errors, _COVERED)), 3)


def _table(found: Sequence[tuple[Timed, Facts, float]], error: dict[str, float]) -> str:
    def is_in_range(each: Timed, facts: Facts) -> bool:
        step = each.step
        range_ = predict(
            step.kernels, step.launches, each.card, step.card, facts | {"error": error}
        )
        return range_.low <= each.seconds <= range_.high

    def row(name: Sequence[str], group: Sequence[tuple[Timed, Facts, float]]) -> list[Any]:
        errors = np.array([abs(seconds / each.seconds - 1) for each, _, seconds in group])
        plain = np.median([abs(_roofline(each) / each.seconds - 1) for each, *_ in group])
        held = np.mean([is_in_range(each, facts) for each, facts, _ in group])
        shares = np.median(errors), np.mean(errors <= 0.3), held, plain
        return [*name, len(group), *(f"{share:.0%}" for share in shares)]

    groups = grouped(found, lambda x: (x[0].source, x[0].step.card.family))
    rows = [row(name, groups[name]) for name in sorted(groups)]  # type: ignore[arg-type,type-var]
    rows.append(row(["all training steps", ""], [x for x in found if x[0].trains]))
    headers = ["Source", "Card", "Steps", "Median error", "Within 30%", "In range", "Roofline"]
    return tabulate(rows, headers, "github")


def main() -> None:
    parser = argparse.ArgumentParser("python -m speed.prediction", description=__doc__)
    parser.add_argument("folder", type=Path, help="the measurements, as CSV files")
    parser.add_argument("--write", action="store_true", help="replace the package's constants")
    parser.add_argument(
        "--kernels",
        type=Path,
        default=cache_folder() / "measured-kernels.jsonl",
        help="where the models' kernels are kept; delete it when a counting rule changes",
    )
    arguments = parser.parse_args()
    fit = Fit(sources.read(arguments.folder, arguments.kernels))
    everything = [True] * len(fit.timed)
    constants = fit.constants(everything)
    families = sorted({each.family for each in fit.timed if each.family})
    folds = {name: index % _FOLDS for index, name in enumerate(families)}
    by_family = _left_out(fit, constants, lambda each: folds.get(each.family))
    by_card = _left_out(fit, constants, lambda each: each.step.card.family)
    error = {
        "other model": _spread([x for x in by_family if x[0].trains]),
        "other card": _spread(by_card),
    }
    print(f"Families left out:\n\n{_table(by_family, error)}\n")
    print(f"Cards left out:\n\n{_table(by_card, error)}")
    if arguments.write:
        facts = {
            "fitted to the measurements of": _CREDITS,
            "constants": {name: float(f"{value:.4g}") for name, value in constants.items()},
            "evidence": fit.evidence(constants, everything),
            "error": error,
        }
        path = Path(step_time.__file__).with_name("fitted.json")
        path.write_text(json.dumps(facts, indent=2) + "\n")


if __name__ == "__main__":
    main()
