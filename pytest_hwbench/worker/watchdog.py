"""Keeping NCCL's watchdog from taking a pause for a hang. `--hw-timeout` finds the real ones."""

import os
from datetime import timedelta
from functools import wraps
from typing import Any

from torch.distributed import distributed_c10d

_LONGER_THAN_ANY_PAUSE = timedelta(days=7)


def outlast_pauses() -> None:
    """The watchdog times a collective by the wall clock, and even one that ended before a pause."""
    os.environ.setdefault("TORCH_NCCL_ENABLE_MONITORING", "0")  # It times the watchdog itself.
    make_group: Any = distributed_c10d._new_process_group_helper

    @wraps(make_group)
    def with_long_timeout(*arguments: Any, **keywords: Any) -> Any:
        return make_group(*arguments, **keywords | {"timeout": _LONGER_THAN_ANY_PAUSE})

    distributed_c10d._new_process_group_helper = with_long_timeout
