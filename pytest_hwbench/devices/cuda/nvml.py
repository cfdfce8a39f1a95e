"""NVIDIA GPUs, as NVML describes them.

python -m pytest_hwbench.devices.cuda.nvml            list the visible GPUs as JSON
python -m pytest_hwbench.devices.cuda.nvml UUID ...   print their readings until ended
"""

import json
import os
import sys
import time
from typing import Any

import pynvml

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.hardware.cores import share_out
from pytest_hwbench.hardware.readings import Reading
from pytest_hwbench.worker.processes import die_with_parent

_PERIOD_SECONDS = 0.1
_THROTTLE_REASONS = {
    0x4: "power cap",
    0x8: "hardware slowdown",
    0x20: "thermal",
    0x40: "thermal",
    0x80: "power brake",
}
_SM_CLOCK, _GPU_SENSOR, _SINCE_DRIVER_LOADED = 1, 0, 0


def visible_gpus() -> list[dict[str, Any]]:
    """The GPUs that CUDA would see, read as CUDA reads CUDA_VISIBLE_DEVICES."""
    count = pynvml.nvmlDeviceGetCount()
    cards = [_card(index) for index in range(count)]
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = cards if setting is None else _select(setting, cards)
    visible = list(map(_usable_part, visible))
    working = [gpu for gpu in visible if "error" not in gpu]
    if visible and not working:
        raise HwbenchError(visible[0]["error"])
    # A process that can see a MIG slice sees the first one, and no other device.
    seen = [gpu for gpu in working if gpu["id"].startswith("MIG-")][:1] or working
    shares = share_out([gpu["host_cores"] for gpu in seen])
    lost = {gpu["lost"]: gpu["error"] for gpu in visible if "lost" in gpu}
    return [
        gpu | {"host_cores": x, "lost_peers": lost} for gpu, x in zip(seen, shares, strict=True)
    ]


def _card(index: int) -> dict[str, Any]:
    """A card that has fallen off the bus must not hide the others."""
    try:
        return _describe(pynvml.nvmlDeviceGetHandleByIndex(index))
    except pynvml.NVMLError as error:
        name = f"GPU {index}"
        return {"id": "", "lost": name, "error": f"{name} did not answer ({error})"}


def _usable_part(gpu: dict[str, Any]) -> dict[str, Any]:
    """CUDA can't use a card that is in MIG mode, but only its slices."""
    handle = ask("GetHandleByUUID", gpu["id"]) if gpu["id"].startswith("GPU-") else None
    if handle is None or not (ask("GetMigMode", handle) or [False])[0]:
        return gpu
    for index in range(ask("GetMaxMigDeviceCount", handle) or 0):
        if part := ask("GetMigDeviceHandleByIndex", handle, index):
            return _describe(part)
    return {"id": "", "error": f"{gpu['name']} is in MIG mode, and has no slice"}


def _select(setting: str, cards: list[dict[str, Any]]) -> list[dict[str, Any]]:
    visible: list[dict[str, Any]] = []
    for entry in setting.split(","):
        gpu = _find(entry.strip(), cards)
        if gpu is None or gpu in visible:
            break
        visible.append(gpu)
    if not visible:
        raise HwbenchError(f"CUDA_VISIBLE_DEVICES={setting!r} hides every GPU")
    return visible


def _find(entry: str, cards: list[dict[str, Any]]) -> dict[str, Any] | None:
    if entry.startswith("MIG-"):
        handle = ask("GetHandleByUUID", entry)
        return _describe(handle) if handle else None
    if entry.startswith("GPU-"):
        matches = [card for card in cards if card["id"].startswith(entry)]
        return matches[0] if len(matches) == 1 else None
    if not entry.isdecimal() or int(entry) >= len(cards):
        return None
    mixed = len({card["name"] for card in cards if "name" in card}) > 1
    if mixed and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        raise HwbenchError(
            "the indices in CUDA_VISIBLE_DEVICES are ambiguous among different GPU models: "
            "use UUIDs, or set CUDA_DEVICE_ORDER=PCI_BUS_ID"
        )
    return cards[int(entry)]


def whole_card(handle: Any) -> Any:
    """A MIG slice has no capability, neighbours or sensors of its own."""
    return ask("GetDeviceHandleFromMigDeviceHandle", handle) or handle


def _describe(handle: Any) -> dict[str, Any]:
    card = whole_card(handle)
    words = ask("GetCpuAffinity", card, (os.cpu_count() or 1) // 64 + 1) or []
    near = [64 * n + bit for n, word in enumerate(words) for bit in range(64) if word >> bit & 1]
    return {
        "id": pynvml.nvmlDeviceGetUUID(handle),
        "name": pynvml.nvmlDeviceGetName(handle),
        "memory_bytes": pynvml.nvmlDeviceGetMemoryInfo(handle).total,
        "capability": list(pynvml.nvmlDeviceGetCudaComputeCapability(card)),
        "host_cores": near,
        "driver": pynvml.nvmlSystemGetDriverVersion(),
        "newest_cuda": pynvml.nvmlSystemGetCudaDriverVersion() // 1000,
    }


def read(uuid: str) -> Reading:
    device = pynvml.nvmlDeviceGetHandleByUUID(uuid)
    handle = whole_card(device)
    # Older drivers have only the second of each pair of calls.
    processes = ask("GetComputeRunningProcesses", device)
    if processes is None:
        processes = ask("GetComputeRunningProcesses_v2", device)
    reasons = ask("GetCurrentClocksEventReasons", handle) or ask(
        "GetCurrentClocksThrottleReasons", handle
    )
    celsius = ask("GetTemperatureV", handle, _GPU_SENSOR) or ask(
        "GetTemperature", handle, _GPU_SENSOR
    )
    milliwatts = ask("GetPowerUsage", handle)
    millijoules = ask("GetTotalEnergyConsumption", handle)
    errors = [ask("GetTotalEccErrors", handle, kind, _SINCE_DRIVER_LOADED) for kind in (0, 1)]
    return Reading(
        device=uuid,
        clock_mhz=ask("GetClockInfo", handle, _SM_CLOCK),
        power_watts=milliwatts and milliwatts / 1000,
        energy_joules=millijoules and millijoules / 1000,
        celsius=celsius,
        throttle_reasons=[name for bit, name in _THROTTLE_REASONS.items() if bit & (reasons or 0)],
        ecc_errors=None if errors == [None, None] else sum(filter(None, errors)),
        pids=None if processes is None else [process.pid for process in processes],
    )


def ask(call: str, *arguments: Any) -> Any:
    """None if the card, the driver or the binding lacks a call."""
    try:
        return getattr(pynvml, f"nvmlDevice{call}")(*arguments)
    except (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError, AttributeError):
        return None


def main(uuids: list[str]) -> None:
    die_with_parent()
    pynvml.nvmlInit()
    if not uuids:
        print(json.dumps(visible_gpus()))
    while uuids:
        for uuid in uuids:
            read(uuid).print()
        time.sleep(_PERIOD_SECONDS)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except pynvml.NVMLError as error:
        sys.exit(f"the NVIDIA driver did not answer ({error})")
    except HwbenchError as error:
        sys.exit(str(error))
