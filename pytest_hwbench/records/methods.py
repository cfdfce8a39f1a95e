"""How each metric was measured, so that a baseline gates only what is still measured alike.

A record lists, for each subject, every method that gives its value. Two records are alike in a
subject if their lists meet, or if either has none.
"""

from pytest_hwbench.registry.metrics import (
    BYTES_MOVED,
    FIRST_STEP,
    FLOPS,
    JOB_SECONDS,
    MEMORY_GROWTH,
    PEAK_MEMORY,
)

Methods = dict[str, list[str]]

STEPS = "steps"
PAUSES = "pauses"
LOSS = "loss"
RULES = "counting rules"

FORMAT_2: Methods = {
    STEPS: ["optimizer calls"],
    PAUSES: ["at every turn"],
    LOSS: ["less GradScaler's scale"],
    RULES: ["torch's formulas"],
    PEAK_MEMORY: ["one rank"],
    FIRST_STEP: ["forked, with torch's import added"],
    JOB_SECONDS: ["forked, to the script's last line"],
    MEMORY_GROWTH: ["one rank"],
}
"""Also those of format 1."""

_FOREIGN = "^(?!aten::|_?c10d|_dtensor::|fsdp::|inductor::|torch_attn::).+::"
REVISED_OPERATORS = {
    FLOPS: f"{_FOREIGN}|::(?!(mm|addmm|bmm|baddbmm|convolution|_scaled_dot_product.*)$)|^[^:]*$",
    BYTES_MOVED: f"{_FOREIGN}|_bag|_renorm|_reduce_$|::put_|(loss|pool|pad).*backward|sparse",
}
"""For each metric, the operators that format 2 may have counted by another rule."""


def in_use(
    *,
    is_command: bool,
    is_whole: bool,
    is_counted: bool,
    on_host: bool,
    has_other_processes: bool,
    waits_outside: bool,
    steps_in_several_calls: bool,
    has_own_loss_scaler: bool,
) -> Methods:
    """The methods of a launch. `on_host` is whether its peak memory is the host's."""
    found: Methods = {}

    def add(subject: str, method: str, *, differs: bool) -> None:
        found[subject] = [method] if differs else [method, *FORMAT_2[subject]]

    add(PAUSES, "only while nothing waits outside", differs=waits_outside)
    if is_counted:
        add(RULES, "our own", differs=True)
    if is_command:
        add(STEPS, "optimizer calls after new gradients", differs=steps_in_several_calls)
        add(LOSS, "less any scale", differs=has_own_loss_scaler)
    start = "from cold" if is_command else "forked before the project's imports"
    if on_host and is_whole:
        add(PEAK_MEMORY, f"every process, {start}", differs=True)
    elif on_host:
        add(PEAK_MEMORY, "one rank and its loaders", differs=has_other_processes)
    if is_whole:
        add(FIRST_STEP, start, differs=True)
        add(JOB_SECONDS, f"{start}, to the last exit", differs=True)
        add(MEMORY_GROWTH, "every process", differs=True)
    return found


def unlike(old: Methods, new: Methods) -> set[str]:
    """The subjects in which two records can't be compared."""
    return {name for name in old.keys() & new.keys() if set(old[name]).isdisjoint(new[name])}
