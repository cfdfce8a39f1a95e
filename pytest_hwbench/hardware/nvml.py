"""List the visible NVIDIA GPUs as JSON.

This runs as a process of its own, so that pytest opens no device and survives a hung driver.
"""

import json
import os
import sys
from typing import Any

import pynvml

from pytest_hwbench.errors import HwbenchError


def visible_gpus() -> list[dict[str, Any]]:
    """The GPUs that CUDA would see, read as CUDA reads CUDA_VISIBLE_DEVICES."""
    pynvml.nvmlInit()
    count = pynvml.nvmlDeviceGetCount()
    cards = [_card(index) for index in range(count)]
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = cards if setting is None else _select(setting, cards)
    working = [gpu for gpu in visible if "error" not in gpu]
    if visible and not working:
        raise HwbenchError(visible[0]["error"])
    return working


def _card(index: int) -> dict[str, Any]:
    """A card that has fallen off the bus must not hide the others."""
    try:
        return _describe(pynvml.nvmlDeviceGetHandleByIndex(index))
    except pynvml.NVMLError as error:
        return {"uuid": "", "error": f"GPU {index} did not answer ({error})"}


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
        handle = pynvml.nvmlDeviceGetHandleByUUID(entry)
        return _describe(handle, pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle))
    if entry.startswith("GPU-"):
        matches = [card for card in cards if card["uuid"].startswith(entry)]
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


def _describe(handle: Any, parent: Any = None) -> dict[str, Any]:
    return {
        "uuid": pynvml.nvmlDeviceGetUUID(handle),
        "name": pynvml.nvmlDeviceGetName(handle),
        "memory_bytes": pynvml.nvmlDeviceGetMemoryInfo(handle).total,
        "generation": pynvml.nvmlDeviceGetCudaComputeCapability(parent or handle)[0],
        "driver": pynvml.nvmlSystemGetDriverVersion(),
    }


if __name__ == "__main__":
    try:
        print(json.dumps(visible_gpus()))
    except pynvml.NVMLError as error:
        sys.exit(f"the NVIDIA driver did not answer ({error})")
    except HwbenchError as error:
        sys.exit(str(error))
