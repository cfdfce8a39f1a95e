"""What NVIDIA's driver knows of each GPU's health. Nothing is set, and no counter is cleared.

python -m pytest_hwbench.devices.cuda.conditions UUID ...    print it as JSON, by UUID
"""

import json
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pynvml

from pytest_hwbench.devices.cuda.nvml import ask, read, whole_card
from pytest_hwbench.worker.processes import die_with_parent

# Memory, the bus, NVLink and the card's own controllers. Most other codes are a program's faults.
_HARDWARE_XIDS = {48, 62, 64, 74, 79, 95, 119, 120, 140}
_XID_SECONDS = 3600
"""The kernel's log outlasts a reset, so an older line says nothing of the card today."""
_UNCORRECTED, _SINCE_DRIVER_LOADED, _RECOVERIES = 1, 0, 1
_RECOVERY_ACTION = 230


def condition(uuid: str, log: list[str]) -> dict[str, Any]:
    """A call that the card or the driver lacks gives None."""
    device = pynvml.nvmlDeviceGetHandleByUUID(uuid)
    card = whole_card(device)
    _, _, pending, failed = ask("GetRemappedRows", card) or [None] * 4
    if pending is None:  # Before Ampere, cards retire whole pages.
        pending = ask("GetRetiredPagesPendingStatus", card)
    # MIG mode turns NVLink off.
    indices = range(0 if uuid.startswith("MIG-") else pynvml.NVML_NVLINK_MAX_LINKS)
    links = {n: up for n in indices if (up := ask("GetNvLinkState", card, n)) is not None}
    recoveries = [ask("GetNvLinkErrorCounter", card, link, _RECOVERIES) for link in links]
    limits = [ask(f"Get{x}Limit", card) for x in ("EnforcedPower", "PowerManagementDefault")]
    [action] = ask("GetFieldValues", card, [_RECOVERY_ACTION]) or [None]
    bus = ask("GetPciInfo", card)
    return {
        "uncorrected_errors": ask("GetTotalEccErrors", card, _UNCORRECTED, _SINCE_DRIVER_LOADED),
        "remap_pending": pending,
        "remap_failed": failed,
        "xids": xids(log, (bus.domain, bus.bus, bus.device), time.monotonic()) if bus else [],
        "needs_recovery": bool(action.value.uiVal) if action and not action.nvmlReturn else None,
        "throttle_reasons": read(uuid).throttle_reasons,
        "pcie_lanes": ask("GetCurrPcieLinkWidth", card),
        "most_pcie_lanes": ask("GetMaxPcieLinkWidth", card),
        "nvlinks": len(links) or None,
        "active_nvlinks": sum(links.values()) if links else None,
        "nvlink_recoveries": sum(filter(None, recoveries)) if links else None,
        "power_limit_watts": limits[0] and limits[0] / 1000,
        "usual_power_limit_watts": limits[1] and limits[1] / 1000,
    }


def xids(log: list[str], address: tuple[int, int, int], now: float) -> list[int]:
    """`log` has records of /dev/kmsg, whose third field is the microseconds since the boot."""
    place = "{:04x}:{:02x}:{:02x}".format(*address)
    pattern = rf"\d+,\d+,(\d+),.*NVRM: Xid \(PCI:{place}[^)]*\): (\d+)"
    found = filter(None, (re.match(pattern, record) for record in log))
    codes = {int(each[2]) for each in found if now - int(each[1]) / 1e6 < _XID_SECONDS}
    return sorted(codes & _HARDWARE_XIDS)


def _kernel_log() -> Iterator[str]:
    """NVML reports only the Xids that come while a program listens. This may need root."""
    with suppress(OSError):  # It also ends so.
        descriptor = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
        while record := os.read(descriptor, 8192):
            yield record.decode(errors="replace")


def main(uuids: list[str]) -> None:
    die_with_parent()
    pynvml.nvmlInit()
    log, found = [record for record in _kernel_log() if "Xid" in record], {}
    for uuid in uuids:
        with suppress(pynvml.NVMLError):  # A lost card must not hide the others.
            found[uuid] = condition(uuid, log)
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1:])
