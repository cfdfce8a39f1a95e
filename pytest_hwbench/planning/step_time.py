"""How long a step's kernels would take on a card.

A kernel takes the longer of its arithmetic and its memory traffic, and a floor. A product is cut
into tiles, which run in waves over the multiprocessors, so a shape that fills them badly is slower.
The host launches beside the card, and so do some collectives. What is fitted is the share of a peak
that each kind of kernel reaches, and that each card sustains.

It works on many steps at once, since `speed.prediction` fits the constants with this same code.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_hwbench.records.profile import Kernel
from pytest_hwbench.registry.devices import Card

Column = NDArray[np.float64]

CARDS_IN_A_NODE = 8
_TILES = ((128, 128), (64, 64), (128, 32), (32, 128))
_LEAST_DEPTH = 256
"""A product with too few tiles is also cut along k, into parts of at least this."""
_BLEND = 4
"""Two costs that run side by side are added in this power, so the smaller still shows a little."""
_HOST_LINK = {"upload": 20e9, "download": 10e9, "pageable upload": 8e9}
"""Assumed bytes per second, as over 16 lanes of PCIe 4."""


@dataclass(frozen=True)
class Step:
    """One rank's work in a step, on one card."""

    kernels: Sequence[Kernel]
    launches: float
    card: Card


@dataclass(frozen=True)
class Times:
    """For each step, except that `of_kernels` is for each kernel of them all."""

    seconds: Column
    arithmetic: Column
    traffic: Column
    communication: Column
    host: Column
    of_kernels: Column


@cache
def fitted() -> dict[str, Any]:
    """The constants, what they are evidence of, and how far off they were on other models."""
    return json.loads((files(__package__) / "fitted.json").read_text())  # type: ignore[no-any-return]


def kind_on(kernel: Kernel, card: Card) -> str:
    """The kind whose constants a kernel has. Some of the differences only a card makes."""
    kind, precision = kernel.kind, precision_on(kernel, card)
    if "attention" in kind:
        # FlashAttention 2 can't use the newer cards' instructions, and cuDNN's kernels do.
        is_newer = card.capability[0] in (9, 10)
        return "attention" if not is_newer else f"{'new' if 'cudnn' in kind else 'old'} attention"
    if precision in ("fp32", "fp64") and kind in ("convolution", "nchw convolution"):
        return "fp32 convolution"
    alignment = {"half": 8, "tf32": 4}.get(precision, 1)
    if kind == "matmul" and any(size % alignment for size in kernel.shape[1:]):
        return "misaligned matmul"
    return kind


def precision_on(kernel: Kernel, card: Card) -> str:
    """A depthwise convolution has too little to multiply to use tensor cores."""
    lacks_tf32 = kernel.precision == "tf32" and not card.tf32_tflops
    return "fp32" if lacks_tf32 or "depthwise" in kernel.kind else kernel.precision


def is_collective(kernel: Kernel) -> bool:
    return kernel.kind.endswith(("all-reduce", "collective"))


def peak_flops(precision: str, card: Card) -> float:
    single = card.fp32_tflops or card.half_tflops
    tflops = {
        "fp8": 2 * card.half_tflops,
        "half": card.half_tflops,
        "tf32": card.tf32_tflops or single,
        "fp64": single / (64 if card.capability[1] else 2),
    }
    return 1e12 * tflops.get(precision, single)


class Model:
    """Some steps, with all that does not depend on the constants worked out."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.names: dict[str, int] = {}
        """The constants that these steps depend on. One that is not given is 1."""
        rows = [(kernel, step.card) for step in steps for kernel in step.kernels]
        self._step = np.repeat(np.arange(len(steps)), [len(step.kernels) for step in steps])
        self._launches = np.array([step.launches for step in steps])
        self._constants = np.array([self._named(*row) for row in rows], int).reshape(-1, 7).T
        sizes = np.array([_sizes(*row) for row in rows]).reshape(-1, 7).T
        self._calls, self._arithmetic, self._traffic, self._floors = sizes[:4]
        self._ranks, self._link, self._overlaps = sizes[4:]
        self._tiled = np.array([i for i, (x, _) in enumerate(rows) if _is_tiled(x)], int)
        self._area, self._depth = _tiling([rows[index] for index in self._tiled])

    def _named(self, kernel: Kernel, card: Card) -> list[int]:
        kind, precision = kind_on(kernel, card), precision_on(kernel, card)
        cores = "fp32" if precision in ("fp32", "fp64") else "half"
        names = ["", "", "", f"traffic/{kind}", f"bandwidth/{card.family}", "", ""]
        if is_collective(kernel):
            names[3:5] = f"link/{kind.removeprefix('overlapped ')}", f"link/{card.family}"
        elif kernel.kind in _HOST_LINK:
            names[3:5] = "", ""
        elif kernel.flops:
            is_backward = "attention backward" in kernel.kind
            names[:3] = f"arithmetic/{kind}", f"peak/{cores}", f"peak/{card.family} {cores}"
            names[5:] = f"depth/{cores}", "arithmetic/attention backward" * is_backward
        return [self.names.setdefault(name, len(self.names)) for name in names]

    def times(self, constants: Mapping[str, float]) -> Times:
        values = np.array([constants.get(name, 1.0) for name in self.names])[self._constants]
        kind, cores, sustained, traffic_share, bandwidth, depth, backward = values

        arithmetic = self._arithmetic.copy()
        tiles = np.array([1, constants["tile/64"], constants["tile/32"], constants["tile/32"]])
        padded = self._area * (self._depth + depth[self._tiled, None]) / tiles
        arithmetic[self._tiled] *= padded.min(axis=1, initial=np.inf)
        arithmetic /= kind * cores * sustained * backward

        traffic = self._traffic / (traffic_share * bandwidth)
        sends = self._ranks > 0
        beyond_node = self._traffic * self._link / constants["network"]
        traffic = np.where(self._ranks > CARDS_IN_A_NODE, np.maximum(traffic, beyond_node), traffic)
        floor = np.where(sends, constants["latency"] * np.sqrt(self._ranks), constants["floor"])
        each = self._calls * (_blended(arithmetic, traffic) + floor * self._floors)

        def total(chosen: Any) -> Column:
            return np.bincount(self._step, each * chosen, len(self._launches)).astype(float)

        beside, in_line = total(self._overlaps), total(1 - self._overlaps)
        # A collective that runs beside other kernels takes multiprocessors and bandwidth from them.
        on_card = _blended(in_line, beside) + constants["overlap"] * beside
        host = self._launches * constants["launch"]
        return Times(
            seconds=_blended(on_card, host),
            arithmetic=total(~sends & (arithmetic > traffic)),
            traffic=total(~sends & (arithmetic <= traffic)),
            communication=on_card - total(~sends),
            host=host,
            of_kernels=each,
        )


def _blended(one: Column, other: Column) -> Column:
    return (one**_BLEND + other**_BLEND) ** (1 / _BLEND)


def _is_tiled(kernel: Kernel) -> bool:
    return len(kernel.shape) == 4 and all(kernel.shape) and "depthwise" not in kernel.kind


def _sizes(kernel: Kernel, card: Card) -> tuple[float, ...]:
    """A tiled product's arithmetic is left as the seconds of one FLOP."""
    if is_collective(kernel):
        [ranks], link = kernel.shape, card.link_gb_per_second * 1e9
        # In a ring each rank sends all but its own share, and does that twice to reduce.
        sent = kernel.bytes * (ranks - 1) / ranks * (2 if "all-reduce" in kernel.kind else 1)
        return kernel.calls, 0, sent / link, ranks > 1, ranks, link, "overlapped" in kernel.kind
    flops, floors = float(kernel.flops), 1.0
    if _is_tiled(kernel):
        # A recurrent network takes a small product for each token of a sequence, one by one.
        floors = max(1, flops / 2 / np.prod(kernel.shape)) if kernel.kind == "recurrent" else 1
        # Attention's backward pass has five products where the forward pass has two.
        flops = floors * (2.5 if "attention backward" in kernel.kind else 1)
    rate = _HOST_LINK.get(kernel.kind, card.gb_per_second * 1e9)
    arithmetic = flops / peak_flops(precision_on(kernel, card), card)
    return kernel.calls, arithmetic, kernel.bytes / rate, floors, 0, 0, 0


def _tiling(rows: Sequence[tuple[Kernel, Card]]) -> tuple[Column, Column]:
    """For each size of tile: the FLOPs per unit of depth with no idle processor, and the depth."""
    shapes = np.array([(*x.shape, card.multiprocessors) for x, card in rows], float).reshape(-1, 5)
    batch, m, n, k, processors = shapes.T[:, :, None]
    tall, wide = np.array(_TILES, float).T[:, None, :]
    # Attention's tile is a block of queries by a whole head, which meets each key and each value.
    attends = np.array(["attention" in kernel.kind for kernel, _ in rows], bool)[:, None]
    head = np.ceil(k / 32) * 32
    n, k, wide = (
        np.where(attends, head, n),
        np.where(attends, 2 * n, k),
        np.where(attends, head, wide),
    )
    tiles = batch * np.ceil(m / tall) * np.ceil(n / wide)
    cuts = np.where(attends, 1, np.maximum(1, np.minimum(processors // tiles, k // _LEAST_DEPTH)))
    waves = tiles * cuts / processors
    # A processor may hold several tiles at once, so the last wave is about half wasted.
    waves = (np.ceil(waves) + np.maximum(1, waves)) / 2
    return 2 * waves * processors * tall * wide, np.ceil(k / cuts / 16) * 16
