"""How the commands write files without losing any."""

import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pytest_hwbench.processes.signals import signals_deferred
from pytest_hwbench.records.files import check_output
from pytest_hwbench.reports.outputs import check_distinct


def check_outputs(outputs: dict[str, Path]) -> None:
    """Refuse, before anything is written, a path that is wrong for its kind of output."""
    check_distinct({f"the {kind} output": path for kind, path in outputs.items()})
    for kind, path in outputs.items():
        check_output(path, kind)


def is_among(path: Path, others: Iterable[Path]) -> bool:
    return path.resolve() in {other.resolve() for other in others}


@contextmanager
def finishing() -> Iterator[None]:
    """Put off a signal to stop until the block has ended. A second Ctrl-C acts at once."""
    received: list[int] = []
    try:
        with signals_deferred() as received:
            yield
    finally:
        if received:
            signal.raise_signal(received[0])
