"""Trainium, as neuron-ls and neuron-monitor describe it.

python -m pytest_hwbench.devices.neuron.driver            list the visible cores as JSON
python -m pytest_hwbench.devices.neuron.driver CORE ...   print their readings until ended
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from pytest_hwbench.devices.neuron import HALF_SIZE
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.hardware.cores import parse_list, share_out
from pytest_hwbench.hardware.readings import Reading
from pytest_hwbench.worker.processes import die_with_parent

_TOOLS = "/opt/aws/neuron/bin"
_MONITOR_CONFIG = {
    "period": "1s",
    "neuron_runtimes": [{"tag_filter": ".*", "metrics": [{"type": "neuroncore_counters"}]}],
    "system_metrics": [{"type": "neuron_hw_counters"}],
}


def visible_cores() -> list[dict[str, Any]]:
    chips = _chips()
    with closing(reports()) as stream:  # neuron-ls doesn't say which kind of chip it lists.
        report: dict[str, Any] = next(stream, {})
    kind = report.get("neuron_hardware_info", {}).get("neuron_device_type")
    if not kind:
        raise HwbenchError("neuron-monitor did not name the Neuron device")
    if not kind.startswith("trainium"):
        raise HwbenchError(f"this machine has {kind}, which can't train")
    wanted = _wanted_cores()
    cores = [
        (core, chip)
        for chip in chips
        for core in chip["neuroncore_ids"]
        if wanted is None or core in wanted
    ]
    shares = share_out([parse_list(chip.get("cpu_affinity") or "") for _, chip in cores])
    driver = None
    with suppress(OSError):
        driver = Path("/sys/module/neuron/version").read_text().strip()
    visible = [
        {
            "id": str(core),
            "name": kind.capitalize() + HALF_SIZE * _has_half_size_cores(kind, chip),
            "memory_bytes": chip["memory_size"] // chip["nc_count"],
            "host_cores": share,
            "driver": driver,
        }
        for (core, chip), share in zip(cores, shares, strict=True)
    ]
    if not visible:
        raise HwbenchError("NEURON_RT_VISIBLE_CORES hides every Neuron core")
    return visible


def _has_half_size_cores(kind: str, chip: dict[str, Any]) -> bool:
    """From Trainium2 on, two physical cores make a logical one unless this setting is 1."""
    return kind != "trainium" and chip.get("logical_neuroncore_config") == 1


def ecc_errors(report: dict[str, Any], kind: str = "") -> dict[int, int]:
    """By chip, in its memory and its SRAM together."""
    counters = report.get("system_data", {}).get("neuron_hw_counters") or {}
    return {
        chip["neuron_device_index"]: sum(n for x, n in chip.items() if "ecc" in x and kind in x)
        for chip in counters.get("neuron_devices") or []
    }


def readings(report: dict[str, Any], chips: dict[str, int]) -> Iterator[Reading]:
    """`chips` has each core's chip. Neuron reports no clocks, power or throttling."""
    errors, counted = ecc_errors(report), set()
    for core, chip in chips.items():
        pids = [
            runtime["pid"]
            for runtime in report.get("neuron_runtime_data") or []
            if _utilization(runtime, core)
        ]
        yield Reading(
            device=core, ecc_errors=None if chip in counted else errors.get(chip), pids=pids
        )
        counted.add(chip)


def _utilization(runtime: dict[str, Any], core: str) -> float:
    cores = runtime.get("report", {}).get("neuroncore_counters", {}).get("neuroncores_in_use") or {}
    return float(cores.get(core, {}).get("neuroncore_utilization", 0))


def _wanted_cores() -> set[int] | None:
    setting = os.environ.get("NEURON_RT_VISIBLE_CORES")
    try:
        return None if setting is None else set(parse_list(setting))
    except ValueError:
        raise HwbenchError(f"NEURON_RT_VISIBLE_CORES={setting!r} is not like 0-7") from None


def _chips() -> Any:
    done = subprocess.run(
        ["neuron-ls", "--json-output"], capture_output=True, text=True, preexec_fn=die_with_parent
    )
    if done.returncode:
        said = (done.stderr or done.stdout).strip().rpartition("\n")[2]
        raise HwbenchError(f"neuron-ls found no device ({said})")
    return json.loads(done.stdout)


def reports() -> Generator[dict[str, Any], None, None]:
    # An unnamed file, so that nothing is left however this process ends.
    with tempfile.TemporaryFile("w") as config:
        json.dump(_MONITOR_CONFIG, config)
        config.flush()
        with subprocess.Popen(
            ["neuron-monitor", "-c", f"/dev/fd/{config.fileno()}"],
            stdout=subprocess.PIPE,
            pass_fds=[config.fileno()],
            preexec_fn=die_with_parent,
        ) as monitor:
            try:
                yield from map(json.loads, monitor.stdout or ())
            finally:
                monitor.kill()


def chips_by_core() -> dict[str, int]:
    return {str(x): chip["neuron_device"] for chip in _chips() for x in chip["neuroncore_ids"]}


def prepare() -> None:
    die_with_parent()
    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", ""), _TOOLS])


def main(cores: list[str]) -> None:
    prepare()
    if not cores:
        print(json.dumps(visible_cores()))
        return
    chips = chips_by_core()
    for report in reports():
        for reading in readings(report, {core: chips[core] for core in cores}):
            reading.print()


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except FileNotFoundError as error:
        sys.exit(f"{error.filename} is not installed")
    except (KeyError, TypeError, ValueError) as error:
        sys.exit(f"Neuron's tools gave an answer that can't be read ({error!r})")
    except HwbenchError as error:
        sys.exit(str(error))
