"""From the sampled times of libraries' functions to the one that is to blame."""

import pytest

from pytest_hwbench.diagnosis.libraries import Sampled, grown_call
from pytest_hwbench.processes.library_calls import Function, Sample, costliest_calls, phases_of
from pytest_hwbench.records.judgement import Culprit
from pytest_hwbench.records.measurement import Environment
from pytest_hwbench.records.profile import Line, Stack
from pytest_hwbench.worker.protocol import SourceLine


def sample(path, seconds, **flags):
    """A path has `file:function` for each frame. The project's have no file, and `*` is an edit."""
    frames = [
        (Function(file, name.rstrip("*"), 1, 9, name.count("*")), 5)
        if file
        else SourceLine(file="train.py", line=len(name), function=name, text=name, span=(1, 9))
        for file, name in (frame.split(":") for frame in path.split())
    ]
    return Sample(seconds, frames, flags.get("no_grad", False), flags.get("blocked", False))


def sampled(paths):
    samples = [sample(*pair) for pair in paths.items()]
    stacks = [
        Stack(
            frames=[Line(**vars(x)) for x in each.frames if isinstance(x, SourceLine)],
            seconds=each.seconds,
        )
        for each in samples
    ]
    return Sampled(stacks, costliest_calls(samples))


def blamed(old, new, lines=(), upgrade="2"):
    environments = [
        Environment(
            host="", kernel="", devices=[], threads=1, stack={"lib": x, "dep": "1", "torch": "1"}
        )
        for x in ("1", upgrade)
    ]
    found = grown_call(sampled(old), sampled(new), environments, lines, sample_seconds=0.01)
    return found and (found.source.function, round(found.seconds, 2))


USUAL = {
    ":main lib/a.py:fit lib/a.py:step torch/a.py:linear": 10,
    ":main lib/a.py:fit lib/b.py:log": 1,
}


def test_the_deepest_edited_function_of_the_upgraded_package_is_named():
    slow = ":main lib/a.py:fit lib/b.py:log lib/b.py:refresh dep/c.py:render"
    assert blamed(USUAL, USUAL | {slow: 3}) == ("refresh", 3)
    old = USUAL | {":main lib/a.py:get lib/a.py:read": 1}
    assert blamed(old, USUAL | {":main lib/a.py:get* lib/a.py:read": 4}) == ("get", 3)


def test_an_edit_that_calls_the_projects_code_more_is_named_unless_that_code_is_new():
    old = USUAL | {":main lib/a.py:get :transform": 1}
    assert blamed(old, USUAL | {":main lib/a.py:get* :transform": 4}) == ("get", 3)
    assert blamed(old, USUAL | {":main lib/a.py:get :transform": 4}) is None
    new_line = Culprit(
        source=Line(file="train.py", line=1, function="f", text="f", span=(1, 1)), cost=""
    )
    assert blamed(old, USUAL | {":main lib/a.py:get* :f": 4}, [new_line]) is None


def test_with_the_same_release_what_was_turned_on_is_named():
    evaluation = ":main lib/a.py:fit lib/a.py:evaluate lib/a.py:step torch/a.py:linear"
    assert blamed(USUAL, USUAL | {evaluation: 4}, upgrade="1") == ("evaluate", 4)


def test_a_new_wrapper_round_old_work_is_not_blamed():
    wrapped = {":main lib/a.py:fit lib/a.py:step lib/a.py:a lib/a.py:b torch/a.py:linear": 10}
    assert blamed(USUAL, wrapped | {":main lib/a.py:fit lib/b.py:log dep/c.py:draw": 4}) == (
        "log",
        3,
    )


def test_an_even_slowdown_names_no_function():
    assert blamed(USUAL, {path: 1.4 * seconds for path, seconds in USUAL.items()}) is None


CALL = "torch/nn/modules/module.py:Module._call_impl"
STEP, BACKWARD = "torch/optim/adam.py:Adam.step", "torch/autograd/graph.py:_engine_run_backward"


@pytest.mark.parametrize(
    ("path", "flags", "phase"),
    [
        (f":main {CALL}", {}, "forward"),
        (f":main {CALL}", {"no_grad": True}, "evaluation"),
        (f":main torch/utils/data/dataloader.py:__next__ {CALL}", {}, "input"),
        (f":main {STEP}", {"no_grad": True}, "optimizer"),
        (f":main {STEP} lightning/a.py:Closure.closure {BACKWARD} {CALL}", {}, "backward"),
        (f":main {BACKWARD}", {"blocked": True}, "communication"),
        (":main torch/serialization.py:save", {}, "checkpoints"),
        (":main torch/optim/adam.py:<module>", {}, "other"),
    ],
)
def test_a_sample_belongs_to_one_phase(path, flags, phase):
    assert phases_of([sample(path, 1, **flags)], blocks_on_others=True) == {phase: 1}
