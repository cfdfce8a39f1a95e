"""What a device's driver already knows to be wrong with it, and what to do about that."""

from collections.abc import Iterator, Sequence
from statistics import median_high
from typing import NamedTuple

from pytest_hwbench.health.records import Condition, Health, Sampled
from pytest_hwbench.records.measurement import POWER_CAP
from pytest_hwbench.reports.wording import plural

_RESET = "drain the node and reset the device; replace it if this comes back"
_WHOLE_BOARD = 8
"""With this many cards visible, every NVLink of theirs has another end."""


class Fault(NamedTuple):
    """One thing that is wrong."""

    verdict: Health
    evidence: str
    next_step: str


def faults_of(part: Sampled, peers: Sequence[Sampled]) -> Iterator[Fault]:
    """`peers` are all the devices of its model, with itself. What is not known is no fault."""
    if (own := part.condition) is None:
        return
    alike = [each.condition for each in peers if each.condition]
    yield from _memory(own)
    yield from _nvlinks(own, alike, sum(each.host == part.host for each in peers), part.model)

    # Some boards give each card eight lanes by design.
    lanes, most = own.pcie_lanes, own.most_pcie_lanes or 0
    usual_lanes = min(most, median_high(x.pcie_lanes or 0 for x in alike))
    if lanes and (lanes <= most / 4 or lanes < usual_lanes):
        cure = "reseat the card and its riser, and check the slot's settings in the BIOS"
        yield Fault("slow", f"its PCIe link has {lanes} of {most} lanes", cure)

    limit, usual = own.power_limit_watts, own.usual_power_limit_watts
    if limit and usual and is_capped(own) and not is_capped_with_all(own, alike):
        yield Fault(
            "slow",
            f"its power limit is {limit:.0f} W, and its default is {usual:.0f} W",
            f"unless that is meant, restore it with `nvidia-smi -i {part.uuid} -pl {usual:.0f}`",
        )

    in_load = part.telemetry.throttle_reasons if part.telemetry else []
    if reasons := sorted({*own.throttle_reasons, *in_load} - {POWER_CAP}):
        cure = "check its cooling and its power supply"
        yield Fault("slow", f"it is throttled ({', '.join(reasons)})", cure)


def is_capped(own: Condition) -> bool:
    return (own.power_limit_watts or 0) < 0.99 * (own.usual_power_limit_watts or 0)


def is_capped_with_all(own: Condition, alike: Sequence[Condition]) -> bool:
    """A limit that several cards share is the site's choice."""
    return len(alike) > 1 and all(x.power_limit_watts == own.power_limit_watts for x in alike)


def _memory(own: Condition) -> Iterator[Fault]:
    if own.remap_failed:
        yield Fault("wrong", "it has failed to remap a bad row of memory", "replace the card")
    if own.uncorrected_errors:
        errors = plural(own.uncorrected_errors, "uncorrected ECC error")
        yield Fault("wrong", f"it has had {errors} since its driver was loaded", _RESET)
    if own.remap_pending:
        yield Fault("wrong", "it has bad memory that only a reset takes out of use", _RESET)
    if own.xids:
        codes = ", ".join(map(str, own.xids))
        cure = f"{_RESET}. NVIDIA's Xid catalogue explains each code"
        yield Fault("wrong", f"its driver logged Xid {codes} in the last hour", cure)
    if own.needs_recovery:
        yield Fault("wrong", "its driver says that it needs a reset or a reboot", _RESET)


def _nvlinks(
    own: Condition, alike: Sequence[Condition], in_host: int, model: str
) -> Iterator[Fault]:
    cure = "check `nvidia-smi nvlink -s` and the fabric manager, then reset the card or reseat it"
    if own.nvlinks and own.active_nvlinks is not None:
        # A card in a slot has links only if someone has fitted a bridge.
        is_bridged = any(word in model.upper() for word in ("PCIE", "RTX", "NVL", "A40"))
        usual = median_high(x.active_nvlinks or 0 for x in alike)
        if in_host >= _WHOLE_BOARD and not is_bridged:
            usual = usual or own.nvlinks
        if own.active_nvlinks < usual and (own.active_nvlinks or not is_bridged):
            active = f"{own.active_nvlinks} of its {own.nvlinks} NVLinks are up"
            yield Fault("slow", f"{active}, where {usual} should be", cure)
    if own.nvlink_recoveries:
        times = plural(own.nvlink_recoveries, "time")
        yield Fault("slow", f"its NVLinks have had to recover from errors {times}", cure)
