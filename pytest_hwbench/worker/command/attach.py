"""What each Python of a command does as it starts. Until it imports torch, that is very little."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from pytest_hwbench.worker import reads, sampler
from pytest_hwbench.worker.command import outsiders
from pytest_hwbench.worker.private.imports import when_imported

VARIABLE = "HWBENCH_LAUNCH"


def attach() -> None:
    launch = json.loads(os.environ[VARIABLE])
    if not outsiders.descends_from(launch):
        outsiders.adopt(launch)  # First, since that needs a process with one thread.
    samples = f"{launch['folder']}/{sampler.SAMPLES}"
    if launch["sampled"]:
        sampler.start(samples, sampler.JOB_PERIOD)
    else:
        os.close(os.open(f"{samples}/{os.getpid()}.jsonl", os.O_CREAT | os.O_WRONLY, 0o600))
    # Both sides must draw the same weights and batches, or their losses would differ.
    rank = os.environ.get("RANK", "0")
    seed = launch["seed"] + (int(rank) if rank.isdecimal() else 0)
    when_imported("random", lambda random: random.seed(seed))
    when_imported("numpy.random", lambda random: random.seed(seed))
    when_imported("torch", lambda torch: _watch(torch, launch["folder"], seed))
    _note_errors(launch["folder"])
    reads.start()


def _watch(torch: Any, folder: str, seed: int) -> None:
    from pytest_hwbench.worker.command import ports, steps

    torch.manual_seed(seed)
    job = _job(folder)
    ports.keep_apart(job)
    steps.watch(job)


def _job(folder: str) -> Any:
    from pytest_hwbench.worker.protocol import JOB_FILE, Job

    return Job.from_json(Path(folder, JOB_FILE).read_bytes())


def _note_errors(folder: str) -> None:
    """Leave word for the host. A job whose thread can't save would go on, and seem fast."""

    def note(error: BaseException | None) -> None:
        from pytest_hwbench.errors import HwbenchError
        from pytest_hwbench.worker.private import denials
        from pytest_hwbench.worker.protocol import FAILURE, REFUSAL
        from pytest_hwbench.worker.source_lines import place_of

        if isinstance(error, HwbenchError):
            Path(folder, FAILURE).write_text(str(error))
        elif error and (message := denials.refused_write(error, _job(folder).view)):
            Path(folder, REFUSAL).write_text(message + place_of(error))

    def watch_threads(threading: Any) -> None:
        in_thread = threading.excepthook

        def on_thread_error(failure: Any) -> None:
            in_thread(failure)
            note(failure.exc_value)

        threading.excepthook = on_thread_error

    in_main = sys.excepthook

    def on_error(kind: Any, error: BaseException, traceback: Any) -> None:
        in_main(kind, error, traceback)
        note(error)

    sys.excepthook = on_error
    when_imported("threading", watch_threads)
