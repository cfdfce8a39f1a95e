"""NVIDIA GPUs."""

from dataclasses import replace

from pytest_hwbench.devices.cuda.cards import CARDS, FAMILIES, family_of
from pytest_hwbench.precisions import NUMBER_FORMATS, precisions_of
from pytest_hwbench.registry.devices import Device, Driver

_ANY = Device(
    name="cuda",
    backend="cuda",
    worker=f"{__name__}.backend:CudaBackend",
    precisions=tuple(NUMBER_FORMATS),
    driver=Driver(
        vendor="NVIDIA",
        module=f"{__name__}.nvml",
        cards=CARDS,
        family_of=family_of,
        loaded_file="/proc/driver/nvidia",
        conditions=f"{__name__}.conditions",
        torch_check=f"{__name__}.backend:torch_problems",
    ),
    pins_memory=True,
    channels_last=True,
    long_warmup=True,
    has_watchdog=True,
    has_peer_links=True,
    can_be_simulated=True,
    precision_overrides=("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"),
    visible_variable="CUDA_VISIBLE_DEVICES",
)

DEVICES = [
    _ANY,
    *(
        replace(_ANY, name=name, precisions=precisions_of(card.capability))
        for name, card in FAMILIES.items()
    ),
]
