"""Describing a machine's simulated GPUs, and the environment in which processes see them."""

import os
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pytest_hwbench import values
from pytest_hwbench.cache import cache_folder
from pytest_hwbench.errors import HwbenchError, unknown
from pytest_hwbench.hardware.catalogue import card_name, known_cards
from pytest_hwbench.registry.devices import DEVICES, Card
from pytest_hwbench.simulator import build
from pytest_hwbench.worker.protocol import SIMULATED_GPUS

MAX_GPUS = 16
SIMULATED_DRIVER = "simulated"
"""What the simulated NVML gives as the driver's version."""
_MAX_SLICES = 7
_DRIVER_SHARE = 0.015
"""The share of its memory that a card keeps from CUDA, as a V100 and an A100 do."""
_THERMAL_SLOWDOWN = 0x40
_THROTTLED_TIME = 1.3
_OTHER_PID = 4_000_000
_PCIE_LANES = 16
_NVLINK_GB_PER_SECOND = 25


@dataclass(frozen=True, kw_only=True)
class SimulatedGpu:
    """One simulated card, with the faults that it has."""

    name: str
    card: Card
    slowdown: float = 1.0
    """Multiplies the time of all its work, with no sign in NVML."""
    throttled: bool = False
    taken_gib: float = 0.0
    """Memory that another process holds."""
    lost_after: int | None = None
    """The number of launches after which it falls off the bus."""
    corrupts: bool = False
    """Whether a bit is wrong in what it computes."""
    exclusive: bool = False
    """Whether it is in exclusive-process mode."""
    old_nvml: bool = False
    mig: int = 0
    """The number of MIG slices that it is divided into."""
    nvlink_down: bool = False
    ecc_errors: int = 0
    """Uncorrected ones, since its driver was loaded."""
    pcie_lanes: int = _PCIE_LANES
    near_cores: range = range(0)


_FAULTS: dict[str, Callable[[str], Any] | None] = {
    "slowdown": values.positive,
    "throttled": None,
    "taken_gib": values.positive,
    "lost_after": lambda text: 0 if text == "0" else values.count(text),
    "corrupts": None,
    "exclusive": None,
    "old_nvml": None,
    "mig": values.count,
    "nvlink_down": None,
    "ecc_errors": values.count,
    "pcie_lanes": lambda text: int(
        values.one_of("number of lanes", "1", "2", "4", "8", "16")(text)
    ),
}


def parse_gpus(text: str, declared: Mapping[str, Card] = {}) -> list[SimulatedGpu]:
    """Read a list such as `8xv100` or `3xa100-80gb,a100-80gb:throttled`."""
    gpus: list[SimulatedGpu] = []
    for entry in text.split(","):
        model, *faults = (part.strip() for part in entry.split(":"))
        counted = re.fullmatch(r"(\d+) *x *(.+)", model)
        name = card_name(counted[2] if counted else model, declared)
        card = (known_cards() | dict(declared))[name]
        if not DEVICES[card.family].can_be_simulated:
            raise HwbenchError(f"only NVIDIA GPUs can be simulated, and not {name}")
        count = values.count(counted[1]) if counted else 1
        if len(gpus) + count > MAX_GPUS:
            raise HwbenchError(f"a machine is limited to {MAX_GPUS} simulated GPUs")
        gpus += [SimulatedGpu(name=name, card=card, **dict(map(_fault, faults)))] * count
    if any(gpu.mig > _MAX_SLICES for gpu in gpus):
        raise HwbenchError(f"a GPU has at most {_MAX_SLICES} MIG slices")
    for gpu in gpus:
        if gpu.nvlink_down and not _nvlinks(gpu.card):
            raise HwbenchError(f"nvlink_down: {gpu.name} has no NVLink")
    return gpus


def _nvlinks(card: Card) -> int:
    return min(18, int(card.link_gb_per_second // _NVLINK_GB_PER_SECOND))


def _fault(text: str) -> tuple[str, Any]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if name not in _FAULTS:
        raise unknown("fault", name, _FAULTS)
    parse = _FAULTS[name]
    if bool(parse) != bool(equals):
        raise HwbenchError(
            f"{name} takes {'a value, as in `' + name + '=2`' if parse else 'no value'}"
        )
    return name, parse(value) if parse else True


class SimulatedGpus:
    """A machine's simulated cards. All that their processes share is in one folder."""

    def __init__(
        self, gpus: Sequence[SimulatedGpu], folder: Path, *, cuda_version: int = 99_000
    ) -> None:
        """`cuda_version` is the newest that the driver runs, as in 12060. With 0 there is none."""
        self.gpus = gpus
        self._folder = folder
        self._preloaded: list[Path] = []
        self._nvml = build.nvml_library(old=any(gpu.old_nvml for gpu in gpus))
        devices = [(gpu, -1) for gpu in gpus]
        devices += [(_slice(gpu), n) for n, gpu in enumerate(gpus) for _ in range(gpu.mig)]
        self.uuids = [f"{'GPU' if parent < 0 else 'MIG'}-{uuid.uuid4()}" for _, parent in devices]
        """Those of the cards, and then those of their slices."""
        lines = [_line(name, *device) for name, device in zip(self.uuids, devices, strict=True)]
        (folder / "cards").write_text("\n".join([str(cuda_version), *lines, ""]))

    def build(self) -> Path:
        """Build the CUDA library if need be, and return it. NVML's alone needs no torch."""
        self._preloaded = self._preloaded or [build.cuda_library(), build.nvrtc_library()]
        return self._preloaded[0]

    def nvml_environ(self, environ: Mapping[str, str]) -> dict[str, str]:
        """Return an environment in which NVML reports these cards, and no real one."""
        return _prepended(environ, LD_LIBRARY_PATH=self._nvml.parent) | {
            SIMULATED_GPUS: str(self._folder)
        }

    def cuda_environ(self, environ: Mapping[str, str]) -> dict[str, str]:
        """Return an environment in which torch runs on these cards."""
        library = self.build()
        if re.search(r"[\s:]", str(library)):
            raise HwbenchError(
                f"the simulated GPU is in {library.parent}, and LD_PRELOAD can't name a path with "
                "a space or a colon: set XDG_CACHE_HOME to another folder"
            )
        compiled = cache_folder() / "simulator" / "inductor"
        preloaded = os.pathsep.join(map(str, self._preloaded))
        return _prepended(self.nvml_environ(environ), LD_PRELOAD=preloaded) | {
            "USE_PYTORCH_KERNEL_CACHE": "0",  # It would keep the simulated NVRTC's kernels.
            "TRITON_LIBCUDA_PATH": str(library.parent),
            # Kernels that were tuned on simulated times must not reach a real card.
            "TORCHINDUCTOR_CACHE_DIR": str(compiled),
            "TRITON_CACHE_DIR": str(compiled / "triton"),
        }


def _prepended(environ: Mapping[str, str], **paths: Path | str) -> dict[str, str]:
    lists = {name: [str(path), environ.get(name, "")] for name, path in paths.items()}
    return {**environ, **{name: os.pathsep.join(filter(None, x)) for name, x in lists.items()}}


def _slice(gpu: SimulatedGpu) -> SimulatedGpu:
    gib = max(1, gpu.card.memory_gib // 8)
    return replace(
        gpu,
        name=f"{gpu.name} MIG 1g.{gib}gb",
        card=gpu.card._replace(memory_gib=gib),
        slowdown=gpu.slowdown * _MAX_SLICES,
    )


def _line(identifier: str, gpu: SimulatedGpu, parent: int) -> str:
    """The columns of `Card` in src/cards.h."""
    card = gpu.card
    half = card.half_tflops
    fp32 = card.fp32_tflops or half
    columns = [
        identifier,
        parent,
        *card.capability,
        card.memory_gib << 30,
        int((_DRIVER_SHARE * card.memory_gib + gpu.taken_gib) * 2**30),
        _OTHER_PID if gpu.taken_gib else 0,
        *(tflops * 1e12 for tflops in (fp32, card.tf32_tflops or fp32, half)),
        card.gb_per_second * 1e9,
        gpu.slowdown * (_THROTTLED_TIME if gpu.throttled else 1),
        _THERMAL_SLOWDOWN * gpu.throttled,
        int(gpu.exclusive),
        int(gpu.corrupts),
        -1 if gpu.lost_after is None else gpu.lost_after,
        gpu.near_cores.start,
        gpu.near_cores.stop - 1,
        _nvlinks(card),
        int(gpu.nvlink_down),
        gpu.ecc_errors,
        gpu.pcie_lanes,
        gpu.name[:95],
    ]
    return " ".join(map(str, columns))
