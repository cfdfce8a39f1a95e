"""What a kind of device declares. Other code asks for these traits, and never for its name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pytest_hwbench.precisions import NUMBER_FORMATS
from pytest_hwbench.registry import Registry

CONTEXT_BYTES = 2**29
"""What a CUDA context is assumed to take of a card. NCCL's buffers take as much again."""


class Card(NamedTuple):
    """A GPU, or the part of a chip that one rank uses, with its dense peaks."""

    family: str
    """The device whose cases it runs."""
    fp32_tflops: float | None
    tf32_tflops: float | None
    half_tflops: float
    memory_gib: int
    gb_per_second: float = 1000
    """The memory's bandwidth."""
    capability: tuple[int, int] = (8, 0)
    multiprocessors: int = 108
    link_gb_per_second: float = 16
    """In one direction, to the other cards of its node. The default is that of PCIe 3."""
    world_sizes: tuple[int, ...] | None = None
    """The numbers of ranks on one node, if it has fewer than its family."""

    def peak_flops(self, precision: str) -> float | None:
        tflops: float | None = getattr(self, NUMBER_FORMATS[precision].peak, None)
        return tflops and tflops * 1e12


class Driver(NamedTuple):
    """How one vendor's accelerators are found and watched."""

    vendor: str
    module: str
    """Run with no arguments, it prints the visible devices. With their ids, it prints readings.

    It is a process of its own, so that pytest opens no device and survives a hung driver.
    """
    cards: Mapping[str, Card] = {}
    """By the names that the driver gives."""
    family_of: Callable[[str], str | None] = lambda name: None
    """The device that a model is, if it is not among the cards."""
    loaded_file: str | None = None
    """A path that exists whenever the driver is loaded."""
    unit: str = "x {}"
    """What follows a count of devices, around the model's name."""
    lock_prefix: str = ""
    """It keeps ids that are not unique, such as core numbers, apart from other vendors'."""
    aligned_runs: bool = False
    """Whether a case needs consecutive ids, from a multiple of their number."""
    doctor: str | None = None
    """A function from the devices found to `hwbench doctor`'s findings."""
    torch_check: str | None = None
    """A function from the devices found to the problems of the installed torch."""
    conditions: str | None = None
    """Run with devices' ids, this module prints the fields of each one's `Condition` as JSON."""


@dataclass(frozen=True, kw_only=True)
class Device:
    """A kind of device that a case can name."""

    name: str
    backend: str
    """The device that stands for any of this one's vendor. Cases get it as a mark too."""
    worker: str
    """What makes a worker's `Backend` from its `Job`."""
    precisions: tuple[str, ...] = ("fp32",)
    driver: Driver | None = None
    """With None, the device is the host's CPU cores."""
    world_sizes: tuple[int, ...] | None = None
    """The numbers of ranks on one node, if not every number works."""
    refuses: Callable[[str, Any], str | None] = lambda precision, layout: None
    """Why a precision and a `Layout` can't run on it, with `{}` for the device's name."""
    requires: str | None = None
    """A module without which the device counts as absent."""
    static_shapes: bool = False
    """Whether each new input shape costs a compilation. Such a case is not profiled."""
    pins_memory: bool = False
    channels_last: bool = False
    long_warmup: bool = False
    """Whether step times need more steps to settle, as a GPU's do."""
    held_until_exit: bool = False
    """Whether a process keeps the device to itself, so that two launches can't take turns."""
    claimed_on_import: bool = False
    """Whether libraries read their rank on import, so that only torch can be preloaded."""
    has_watchdog: bool = False
    """Whether a collective times out if its ranks are paused for long."""
    has_peer_links: bool = False
    """Whether two ranks can send to each other directly, over a link that is worth checking."""
    can_be_simulated: bool = False
    computes_in_caller: bool = False
    """Whether the thread that calls an operator also computes it, as on a CPU."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """Set in every worker's environment."""
    sets_variables: str | None = None
    """A function that sets those which depend on the `Job`, and imports no torch."""
    precision_overrides: tuple[str, ...] = ()
    """Variables that would change a case's precision. A factory's workers don't get them."""
    visible_variable: str | None = None
    """The variable that gets the ids of a launch's devices."""
    port_variable: str | None = None
    """The variable that gets a free address, where a fixed one would make cases collide."""

    @property
    def is_accelerator(self) -> bool:
        return self.driver is not None

    @property
    def is_generic(self) -> bool:
        """Whether it stands for any of its vendor's accelerators."""
        return self.is_accelerator and self.name == self.backend

    def objection(self, precision: str, ranks_per_node: int, layout: Any) -> str | None:
        """Why no machine could run a combination."""
        if precision not in self.precisions:
            return f"{self.name} has no {precision}"
        if self.world_sizes and ranks_per_node not in self.world_sizes:
            return f"{self.name} runs only {', '.join(map(str, self.world_sizes))} ranks on a node"
        reason = self.refuses(precision, layout)
        return reason and reason.format(self.name)


DEVICES = Registry(
    Device,
    "pytest_hwbench.devices",
    *(f"pytest_hwbench.devices.{vendor}:DEVICES" for vendor in ("cpu", "xla", "cuda", "neuron")),
)


def drivers() -> dict[str, Driver]:
    """Each vendor's driver, by its back end."""
    return {device.backend: device.driver for device in DEVICES.all.values() if device.driver}
