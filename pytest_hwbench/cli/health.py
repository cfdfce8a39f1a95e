"""Find a slow or wrong device, link or host, with no test file and no baseline."""

import argparse
import resource
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from pytest_hwbench import values
from pytest_hwbench.cache import cache_folder
from pytest_hwbench.cli.arguments import checked
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.registry.devices import DEVICES

_LOG_INTERVAL_SECONDS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The exit status is 0 if all is healthy, 1 if anything is slow, wrong, down or hung, and 4 "
        "if it could not check."
    )

    def option(name: str, metavar: str, text: str, **how: object) -> None:
        flags = f"--hw-{name}", f"--{name}"
        parser.add_argument(*flags, dest=name, metavar=metavar, help=text, **how)  # type: ignore[arg-type]

    seconds = checked(values.seconds)
    option("hosts", "A,B", "the hosts to check (default: this one)", type=checked(values.hosts))
    option("json", "PATH", "write the report as JSON", type=Path)
    option("html", "PATH", "write a page with heat maps", type=Path)
    parser.add_argument("-v", "--verbose", action="store_true", help="print every check")
    parser.add_argument(
        "--quick", action="store_true", help="only read what the driver knows, and load nothing"
    )
    backends = [name for name, x in DEVICES.all.items() if x.is_generic or x.computes_in_caller]
    parser.add_argument(
        "--device", choices=backends, help="default: the accelerators or, with none, the CPU cores"
    )
    option("seconds", "SECONDS", "the load's length (default: 60, or 10 on a CPU)", type=seconds)
    option(
        "threshold",
        "PERCENT",
        "how far below its peers a device is slow (default: 5%%, or 30%% for a CPU core)",
        type=checked(values.fraction),
    )
    option("timeout", "SECONDS", "the wait for an answer (default: 120)", type=seconds, default=120)
    option(
        "launcher",
        "COMMAND",
        "runs a program on {host} (default: ssh)",
        type=checked(values.launcher),
    )
    option("data", "DIR", "where to time the disk (default: the temporary folder)", type=Path)
    option("simulate", "8xa100", "check simulated GPUs, as in 7xa100,a100:throttled")
    parser.add_argument(
        "--past",
        type=Path,
        default=cache_folder() / "health",
        metavar="DIR",
        help="where earlier speeds are kept (default: ~/.cache/pytest-hwbench/health)",
    )
    parser.add_argument(
        "--forget-past", action="store_true", help="start the past afresh, as after an upgrade"
    )


def run(arguments: argparse.Namespace) -> int:
    from pytest_hwbench.cli.outputs import check_outputs, finishing
    from pytest_hwbench.engine.hosts import HostSettings
    from pytest_hwbench.health.fleet import HealthRequest, examine
    from pytest_hwbench.health.report import health_page, health_text
    from pytest_hwbench.processes.signals import unwinding_on
    from pytest_hwbench.records.files import write_record, write_text
    from pytest_hwbench.reports import outputs as files

    if arguments.simulate and arguments.hosts:
        raise HwbenchError("simulated GPUs are all on this host: leave out --hw-hosts")
    if arguments.data and not (arguments.hosts or arguments.data.is_dir()):
        raise HwbenchError(f"--hw-data: {arguments.data} is not a folder")
    outputs = {k: v for k, v in {"health": arguments.json, "html": arguments.html}.items() if v}
    check_outputs(outputs)
    files.check(outputs)
    files.discard(outputs)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # Each host and each device takes several descriptors.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    request = HealthRequest(
        hosts=HostSettings(
            nodes=arguments.hosts or (),
            launcher=arguments.launcher,
            simulate=arguments.simulate,
            launches=not arguments.quick,
        ),
        backend=arguments.device,
        seconds=arguments.seconds,
        timeout=arguments.timeout,
        threshold=arguments.threshold,
        data=str(arguments.data.absolute()) if arguments.data else "synthetic",
        past=arguments.past,
        forget_past=arguments.forget_past,
        quick=arguments.quick,
    )
    progress = _Progress()
    with unwinding_on(signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        report = examine(request, progress.show).redacted()
    with finishing():
        progress.clear()
        print(health_text(report, verbose=arguments.verbose), flush=True)
        if arguments.json:
            write_record(arguments.json, report)
        if arguments.html:
            write_text(arguments.html, health_page(report))
    return int(bool(report.suspects))


class _Progress:
    """On a terminal, one line that is rewritten. In a log, a new line now and then."""

    def __init__(self) -> None:
        self._shown_at = time.monotonic()

    def clear(self) -> None:
        if sys.stderr.isatty():
            self.show("")

    def show(self, text: str) -> None:
        if sys.stderr.isatty():
            print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
        elif time.monotonic() - self._shown_at >= _LOG_INTERVAL_SECONDS:
            self._shown_at = time.monotonic()
            print(text, file=sys.stderr, flush=True)
