"""How a figure is written with its unit."""

_SCALES: dict[str, list[tuple[str, float]]] = {
    "B": [("MiB", 2**20)],
    "FLOP": [("TFLOP", 1e12), ("GFLOP", 1e9), ("MFLOP", 1e6)],
    "s": [("s", 1), ("ms", 1e-3), ("us", 1e-6)],
    "B/s": [("TB/s", 1e12), ("GB/s", 1e9), ("MB/s", 1e6)],
    "FLOP/s": [("TFLOP/s", 1e12), ("GFLOP/s", 1e9), ("MFLOP/s", 1e6)],
}


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def quantity(unit: str, *values: float) -> str:
    """For example `12.5 ms` or, for two values, `12.5 -> 14 ms`."""
    largest = max(map(abs, values))
    name, size = next((x for x in _SCALES.get(unit, ()) if largest >= x[1]), (unit, 1))
    return f"{' -> '.join(number(value / size) for value in values)} {name}".rstrip()
