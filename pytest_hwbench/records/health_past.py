"""Each host's latest healthy speeds, in a file of its own."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.records.baselines import file_name
from pytest_hwbench.records.files import FORMAT, read_record, write_record
from pytest_hwbench.records.health import HealthReport, Past

_KEPT_RUNS = 9

Speeds = dict[str, dict[str, list[float]]]


class PastStore:
    """A folder of such files. The links between hosts have one more."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def load(self, hosts: Iterable[str]) -> Speeds:
        speeds: Speeds = {}
        for path in filter(Path.exists, map(self._path, hosts)):
            try:
                speeds |= read_record(path, Past).speeds
            except HwbenchError as error:
                raise HwbenchError(f"{error}\n  --forget-past replaces it.") from None
        return speeds

    def add(self, report: HealthReport, past: Speeds) -> None:
        """Keep the speeds of the healthy parts of hosts in which nothing is suspected."""
        troubled = {part.host for part in report.suspects}
        by_host: defaultdict[str, Speeds] = defaultdict(dict)
        for part in [*report.devices, *report.hosts, *report.links]:
            kept = dict(past.get(part.key, {}))
            for name, check in part.checks.items() if part.verdict == "healthy" else ():
                kept[name] = [*kept.get(name, []), check.value][-_KEPT_RUNS:]
            by_host[part.host][part.key] = kept
        for host in by_host.keys() - troubled:
            write_record(self._path(host), Past(format=FORMAT, speeds=by_host[host]))

    def _path(self, host: str) -> Path:
        return self._folder / f"{file_name(host or 'links')}.json"
