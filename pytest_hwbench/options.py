"""The plugin's options: their flags, their help and their values."""

import re
from argparse import SUPPRESS
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pytest_hwbench import values
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.names import Scale, Weights
from pytest_hwbench.registry.devices import DEVICES

OUTPUT_FLAGS = {"results": "--hw-json", "markdown": "--hw-markdown", "html": "--hw-html"}
EVERY_CASE = "all"
GROUPS = {
    "the usual options": "compare_ref count save_baseline compare_baseline thresholds markdown "
    "html json",
    "what fails": "limits memory_threshold max_slowdown profile fail_inconclusive "
    "allow_no_baseline accept approve_edits require",
    "what is compared with": "compare_packages compare_python compare_command baseline_dir "
    "baseline_ref no_rerun",
    "how long to measure": "watch budget total_budget time_limit timeout launches steps epochs "
    "whole_launches shard",
    "side effects": "writable",
    "workloads": "scale data weights batch_size precompile price",
    "machines": "threads oversubscribe hosts launcher simulate cards",
    "diagnosis": "traces no_diagnosis debug_log",
}
"""The sections of `--help` and of the manual, with their fields in order."""


def _requirement(value: str) -> tuple[int, str]:
    match = re.fullmatch(r"(?:([1-9]\d{0,5})x)?(.*)", value.strip().lower(), re.DOTALL)
    number, device = match.groups("1") if match else ("1", value)
    return int(number), DEVICES[device].name


def _shard(value: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,4})/(\d{1,4})", value.strip())
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise HwbenchError(f"expected I/N with I from 1 to N, such as 2/4, not {value!r}")
    return int(match[1]), int(match[2])


def _option(
    flag: str,
    metavar: str | None,
    description: str,
    parse: Callable[[str], Any] = str,
    default: Any = None,
) -> Any:
    """A field of Options. With no metavar it is a switch; with a tuple default it can repeat."""
    metadata = {"flag": flag, "metavar": metavar, "help": description, "parse": parse}
    return field(default=default if metavar else False, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Options:
    """A run's checked options."""

    root: Path
    """The project's folder, which case ids and the default baseline folder start from."""
    typed: dict[str, list[str]] = field(default_factory=dict)
    """The values that the command line gave, by their flags."""
    save_baseline: bool = _option("--save-baseline", None, "record each passing case's baseline")
    compare_baseline: bool = _option(
        "--compare-baseline", None, "fail on a regression against the stored baselines"
    )
    compare_ref: str | None = _option(
        "--compare-ref", "REF", "fail on a regression against a git ref, run side by side"
    )
    compare_python: str | None = _option(
        "--compare-python",
        "PATH",
        "fail on a regression against another interpreter's stack; --compare-ref's ref runs on it",
    )
    compare_packages: tuple[str, ...] = _option(
        "--compare-package",
        "NAME==VERSION",
        "fail on a regression against this environment with another release in it; can repeat",
        default=(),
    )
    compare_command: str | None = _option(
        "--compare-command",
        "COMMAND",
        "for `hwbench run`: compare speeds with another command, run side by side",
    )
    count: bool = _option(
        "--hw-count", None, "count each step's work exactly in place of timing it; needs no GPU"
    )
    baseline_dir: Path = _option(
        "--baseline-dir", "DIR", "where baselines are kept (default: baselines)", Path
    )
    baseline_ref: str | None = _option(
        "--hw-baseline-ref", "REF", "read baselines from a git ref, and fail on edits to the gate"
    )
    no_rerun: bool = _option(
        "--hw-no-rerun", None, "never settle doubt by running the baseline's commit"
    )
    approve_edits: bool = _option(
        "--hw-approve-edits", None, "allow edits to the gate, and use this tree's baselines"
    )
    thresholds: tuple[tuple[str | None, float], ...] = _option(
        "--hw-threshold",
        "[NAME=]PERCENT",
        "the slowdown that fails (default: 5%), or one metric's change that does; can repeat",
        values.threshold,
        (),
    )
    limits: tuple[values.Limit, ...] = _option(
        "--hw-limit",
        "NAME>=VALUE",
        "fail a case whose metric is under a floor, or with <=, over a ceiling; can repeat",
        values.limit,
        (),
    )
    memory_threshold: float | None = _option(
        "--hw-memory-threshold",
        "PERCENT",
        "the growth in peak memory that fails (default: 10%, or 1% when counting)",
        values.fraction,
    )
    max_slowdown: float | None = _option(
        "--hw-max-slowdown",
        "PERCENT",
        "the slowdown that fails even if the machine is slower too (default: 25%)",
        values.fraction,
    )
    profile: Literal["pr", "nightly"] | None = _option(
        "--hw-profile",
        "pr|nightly",
        "whether a machine that is slower than usual warns (pr, the default) or fails (nightly)",
        values.one_of("profile", "pr", "nightly"),
    )
    fail_inconclusive: bool = _option("--hw-fail-inconclusive", None, "fail an inconclusive case")
    allow_no_baseline: bool = _option(
        "--hw-allow-no-baseline", None, "only warn about a case that has no baseline"
    )
    accept: tuple[str, ...] = _option(
        "--hw-accept",
        "CASE",
        "waive a case's failure in a paired run, or `all`; can repeat",
        default=(),
    )
    budget: float | None = _option(
        "--hw-budget",
        "SECONDS",
        "a case's time for reaching a verdict (default: 120 at small scale, 900 at full)",
        values.seconds,
    )
    watch: float | None = _option(
        "--hw-watch",
        "SECONDS",
        "how long to follow each whole job; 0 times only steps (default: 60 for scripts, else 0)",
        values.seconds_or_zero,
    )
    total_budget: float | None = _option(
        "--hw-total-budget",
        "SECONDS",
        "the whole run's time: headline cases go first, and the rest may not be run",
        values.seconds,
    )
    time_limit: float | None = _option(
        "--hw-time-limit",
        "SECONDS",
        "stop and fail then, even in the middle of a case, and keep what was measured",
        values.seconds,
    )
    shard: tuple[int, int] | None = _option(
        "--hw-shard", "I/N", "run one part of the cases; `hwbench merge` joins the results", _shard
    )
    timeout: float = _option(
        "--hw-timeout",
        "SECONDS",
        "the longest wait for a step, compilation aside (default: 300)",
        values.seconds,
        300.0,
    )
    require: tuple[tuple[int, str], ...] = _option(
        "--hw-require", "8xv100", "fail if the machine has less; can repeat", _requirement, ()
    )
    json: Path | None = _option("--hw-json", "PATH", "write the results as JSON", Path)
    markdown: Path | None = _option("--hw-markdown", "PATH", "write a Markdown report", Path)
    html: Path | None = _option("--hw-html", "PATH", "write a self-contained HTML report", Path)
    traces: Path | None = _option(
        "--hw-traces", "DIR", "profile every case, and save traces for Perfetto there", Path
    )
    no_diagnosis: bool = _option("--hw-no-diagnosis", None, "never run the profiled launch")
    debug_log: Path | None = _option(
        "--hw-debug-log", "PATH", "log every process that is started, and every message", Path
    )
    writable: tuple[str, ...] = _option(
        "--hw-writable",
        "PATH",
        "make a launch's writes under a path, or its uploads to an address, real; can repeat",
        default=(),
    )
    price: dict[str, float] | None = _option(
        "--hw-price",
        "DOLLARS",
        "the price of one device for an hour, such as 3.90, 31.22/8 or v100=3.06,a100=4.10",
        values.prices,
    )
    epochs: float | None = _option(
        "--hw-epochs", "N", "really train this many epochs, in one launch", values.positive
    )
    precompile: bool = _option(
        "--hw-precompile", None, "only fill the compilers' caches, and record nothing"
    )
    oversubscribe: bool = _option(
        "--hw-oversubscribe", None, "also run CPU cases with more ranks than cores, ungated"
    )
    hosts: tuple[str, ...] | None = _option(
        "--hw-hosts", "A,B", "the nodes for cases that span several", values.hosts
    )
    launcher: str | None = _option(
        "--hw-launcher", "COMMAND", "what runs a program on {host} (default: ssh)", values.launcher
    )
    scale: Scale | None = _option(
        "--hw-scale",
        "small|full",
        "the models' size (default: small on a CPU, full elsewhere)",
        values.one_of("scale", "small", "full"),
    )
    data: str = _option(
        "--hw-data", "synthetic|hub|DIR", "the data (default: synthetic)", default="synthetic"
    )
    weights: Weights = _option(
        "--hw-weights",
        "seeded|pretrained",
        "start from seeded random weights (the default), or from the public checkpoints",
        values.one_of("weights", "seeded", "pretrained"),
        "seeded",
    )
    simulate: str | None = _option(
        "--hw-simulate",
        "8xv100",
        "run the CUDA cases on simulated GPUs, which show errors and memory but no speed",
    )
    cards: tuple[str, ...] = _option(
        "--hw-card",
        "NAME:FIELDS",
        "declare a GPU model, as in 'NVIDIA A40: fp16=149.7 memory_gib=48'; can repeat",
        default=(),
    )
    batch_size: int | None = _option(
        "--hw-batch-size",
        "N",
        "samples per rank in each batch, in place of the marker's",
        values.count,
    )
    launches: int | None = _option(
        "--hw-launches",
        "N",
        "take exactly this many launches (default: until a verdict)",
        values.count,
    )
    steps: int | None = _option(
        "--hw-steps",
        "N",
        "timed or counted steps per launch (default: by the step time, or 10 counted)",
        values.count,
    )
    threads: int = _option(
        "--hw-threads", "N", "torch threads, and CPU cores, per rank (default: 1)", values.count, 1
    )
    whole_launches: bool = _option(
        "--hw-whole-launches", None, "keep only one launch on the devices at a time"
    )
    # For the `hwbench` commands, and for the second pytest that looks at another ref.
    inventory_to: Path | None = _option("--hw-inventory-to", "PATH", SUPPRESS, Path)
    describe_to: int | None = _option("--hw-describe-to", "FD", SUPPRESS, values.count)
    describe_case: str | None = _option("--hw-describe-case", "NAME", SUPPRESS)
    describe_id: str | None = _option("--hw-describe-id", "ID", SUPPRESS)

    @property
    def outputs(self) -> dict[str, Path]:
        """The files to write, by kind."""
        paths = {"results": self.json, "markdown": self.markdown, "html": self.html}
        return {kind: path for kind, path in paths.items() if path}

    @property
    def named_metrics(self) -> list[str]:
        return [*(name for name, _ in self.thresholds if name), *(x.name for x in self.limits)]

    @property
    def paired(self) -> bool:
        others = self.compare_python, self.compare_packages, self.compare_command
        return bool(self.compare_ref or any(others))

    @property
    def comparing(self) -> bool:
        return self.compare_baseline or self.paired
