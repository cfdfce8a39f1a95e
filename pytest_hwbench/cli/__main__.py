import sys

from pytest_hwbench.cli import main

sys.exit(main())
