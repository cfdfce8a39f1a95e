"""The constants that best explain some measured times, near what is known beforehand."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.optimize import least_squares

from pytest_hwbench.planning.step_time import Model, is_collective, kind_on, precision_on
from speed.prediction.sources import Timed

_NOISE = 0.1
"""In logarithms. A larger error counts for less than its square."""
_SOURCE_WEIGHTS = {"timm-train": 200, "timm-infer": 120, "mpt-fsdp": 80}
_USUAL_WEIGHT = 50
"""How many measurements a source counts as, however many it has."""
_LEAST_SHARE = 0.03
"""Of some step's time, for a kernel to be evidence."""

# Expected values, with their deviations in logarithms. A name takes the first that begins it.
_PRIORS = {
    "floor": (2.5e-6, 0.3),
    "launch": (1e-5, 0.2),
    "latency": (8e-6, 0.5),
    "network": (100e9, 0.7),
    "overlap": (0.2, 0.7),
    "tile/64": (0.75, 0.3),
    "tile/32": (0.55, 0.3),
    "depth/": (32, 0.7),
    "peak/fp32": (0.8, 0.2),
    "peak/half": (0.8, 0.2),
    "peak/": (1, 0.25),
    "bandwidth/": (1, 0.1),
    "link/all-reduce": (0.75, 0.3),
    "link/collective": (0.75, 0.3),
    "link/": (1, 0.2),
    "arithmetic/matmul": (1, 0.01),
    "arithmetic/attention backward": (0.85, 0.2),
    "arithmetic/old attention": (0.5, 0.3),
    "arithmetic/depthwise": (0.3, 1),
    "arithmetic/nchw depthwise": (0.3, 1),
    "arithmetic/other": (0.3, 0.1),
    "arithmetic/": (0.8, 0.5),
    "traffic/elementwise": (0.85, 0.1),
    "traffic/generated": (0.8, 0.1),
    "traffic/": (0.6, 0.6),
}
_UNSEEN = ("traffic/generated", "traffic/recurrent", "arithmetic/recurrent", "arithmetic/other")
"""No source has these, so they keep what is expected."""
_GLOBAL = ("floor", "launch", "latency", "network", "overlap", "tile/64", "tile/32")


def _prior(name: str) -> tuple[float, float]:
    return next(value for start, value in _PRIORS.items() if name.startswith(start))


class Fit:
    """Some measurements, to which any share can be fitted."""

    def __init__(self, timed: Sequence[Timed]) -> None:
        self.timed = timed
        self.model = Model([each.step for each in timed])
        self.names = sorted({*filter(None, self.model.names), *_GLOBAL, *_UNSEEN})
        self.seconds = np.array([each.seconds for each in timed])

    def constants(
        self, used: Sequence[bool], start: Mapping[str, float] = {}, rounds: int = 30
    ) -> dict[str, float]:
        """One that no used measurement depends on comes out as it was expected."""
        sizes = Counter(x.source for x, is_used in zip(self.timed, used, strict=True) if is_used)
        weights = np.array(used) * [
            _SOURCE_WEIGHTS.get(x.source, _USUAL_WEIGHT) / (sizes[x.source] or 1)
            for x in self.timed
        ]
        expected, deviations = np.array(list(map(_prior, self.names))).T

        def named(logs: np.ndarray) -> dict[str, float]:
            return dict(zip(self.names, (expected * np.exp(logs)).tolist(), strict=True))

        def residuals(logs: np.ndarray) -> np.ndarray:
            errors = np.log(self.model.times(named(logs)).seconds / self.seconds) / _NOISE
            softened = np.sign(errors) * np.sqrt(2 * (np.hypot(1, errors) - 1))
            return np.concatenate([np.sqrt(weights) * softened, logs / deviations])

        first = np.log([start.get(x, _prior(x)[0]) for x in self.names] / expected)
        return named(least_squares(residuals, first, ftol=1e-3, max_nfev=rounds).x)

    def evidence(self, constants: Mapping[str, float], used: Sequence[bool]) -> list[str]:
        times = self.model.times(constants)
        of_kernels, found = iter(times.of_kernels), set()
        for each, seconds, is_used in zip(self.timed, times.seconds, used, strict=True):
            shares: Counter[str] = Counter()
            card = each.step.card
            for kernel in each.step.kernels:
                names = [f"traffic/{kind_on(kernel, card)}", f"bandwidth/{card.family}"]
                names += [f"peak/{card.family} {precision_on(kernel, card)}"] * bool(kernel.flops)
                names = [f"link/{card.family}"] if is_collective(kernel) else names
                shares.update(dict.fromkeys(names, next(of_kernels) / seconds))
            found |= {name for name, share in shares.items() if is_used and share >= _LEAST_SHARE}
        return sorted(found)
