"""Have a Python that a side's process starts attach to that side.

boot.py puts this folder on PYTHONPATH, and hwbench.pth puts it back where a job has replaced that.
"""

import os
import sys
from importlib import import_module

folder = os.path.dirname(__file__)  # noqa: PTH120 - a system's tool may run a very old Python
sys.path[:] = [entry for entry in sys.path if entry != folder]


class TooOld:
    """Stops a job that could be neither measured nor kept from publishing."""

    @staticmethod
    def find_spec(name, path, target=None):  # type: ignore[no-untyped-def]
        if name == "torch":
            sys.exit("hwbench needs Python 3.11 or later, and the job runs on " + sys.executable)


if sys.version_info >= (3, 11):  # noqa: UP036
    from importlib.util import module_from_spec, spec_from_file_location

    spec = spec_from_file_location("hwbench_boot", os.path.dirname(folder) + "/boot.py")  # noqa: PTH120
    assert spec
    assert spec.loader
    boot = module_from_spec(spec)
    spec.loader.exec_module(boot)
    boot.inherit()
else:
    sys.meta_path.insert(0, TooOld)

# Run the module of this name that this one hides. Python ignores the error if there is none.
del sys.modules[__name__]
import_module(__name__)
