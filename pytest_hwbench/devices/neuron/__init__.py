"""AWS Trainium. One NeuronCore is one device."""

from dataclasses import replace

from pytest_hwbench.devices.xla import refuses_deepspeed, refuses_sharding
from pytest_hwbench.registry.devices import Card, Device, Driver

HALF_SIZE = ", LNC=1"
"""It follows a chip's name where each logical core is one physical core, and not two."""

_ANY = Device(
    name="neuron",
    backend="neuron",
    worker=f"{__name__}.flows:open_flow",
    precisions=("fp32", "bf16"),
    driver=Driver(
        vendor="Neuron",
        module=f"{__name__}.driver",
        cards={
            "Trainium": Card("trn1", None, None, 95, 16),
            "Trainium2": Card("trn2", None, None, 166.75, 24, world_sizes=(1, 4, 16, 64)),
            f"Trainium2{HALF_SIZE}": Card("trn2", None, None, 83.375, 12),
            "Trainium3": Card("trn3", None, None, 167.75, 36),
            f"Trainium3{HALF_SIZE}": Card("trn3", None, None, 83.875, 18),
        },
        loaded_file="/dev/neuron0",
        unit="{} cores",
        lock_prefix="neuron-",
        aligned_runs=True,
        doctor=f"{__name__}.doctor:findings",
        conditions=f"{__name__}.conditions",
        torch_check=f"{__name__}.backend:torch_problems",
    ),
    refuses=refuses_deepspeed,
    static_shapes=True,
    held_until_exit=True,
    claimed_on_import=True,
    variables={"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"},
    sets_variables=f"{__name__}.compiler:set_variables",
    port_variable="NEURON_RT_ROOT_COMM_ID",
)

DEVICES = [
    _ANY,
    replace(_ANY, name="trn1", world_sizes=(1, 2, 8, 32), refuses=refuses_sharding),
    replace(_ANY, name="trn2", world_sizes=(1, 2, 4, 8, 16, 32, 64, 128)),
    replace(_ANY, name="trn3"),
]
