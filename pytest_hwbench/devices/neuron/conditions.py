"""The uncorrected ECC errors of each core's chip, as neuron-monitor counts them.

python -m pytest_hwbench.devices.neuron.conditions CORE ...    print them as JSON, by core
"""

import json
import sys
from contextlib import closing

from pytest_hwbench.devices.neuron import driver


def main(cores: list[str]) -> None:
    driver.prepare()
    chips = driver.chips_by_core()
    with closing(driver.reports()) as reports:
        errors = driver.ecc_errors(next(reports, {}), "uncorrected")
    print(json.dumps({core: {"uncorrected_errors": errors.get(chips[core])} for core in cores}))


if __name__ == "__main__":
    main(sys.argv[1:])
