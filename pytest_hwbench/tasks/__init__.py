"""The built-in kinds of work, one file each."""

from pytest_hwbench.case import Evaluation, Generation, Operation, Training
from pytest_hwbench.registry.tasks import Task
from pytest_hwbench.worker.protocol import Checks

TASKS = [
    Task(name="train", returns=Training, run=f"{__name__}.training:train"),
    Task(name="evaluate", returns=Evaluation, run=f"{__name__}.evaluation:evaluate"),
    Task(name="operation", returns=Operation, run=f"{__name__}.operation:call_repeatedly"),
    Task(name="generate", returns=Generation, run=f"{__name__}.generation:generate"),
    Task(name="checks", returns=Checks, run=f"{__name__}.checks:run_checks"),
]
