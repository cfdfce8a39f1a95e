"""From two sides' stacks to the lines whose time grew."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_hwbench.diagnosis.stacks import grown_lines
from pytest_hwbench.records.profile import Line, Stack


def stacks(seconds, moved=0):
    """Keys are frames, outermost first, each a function and its line's text."""

    def line(frame):
        function, text = frame.split(":")
        number = moved + sum(text.encode())
        return Line(file="a.py", line=number, function=function, text=text, span=(1, 9))

    return [Stack(frames=list(map(line, key.split())), seconds=x) for key, x in seconds.items()]


def found(old, new):
    grown = grown_lines(stacks(old), stacks(new, moved=7), 0.002)
    return {f"{x.frames[-1].function}:{x.frames[-1].text}": round(x.added, 6) for x in grown}


USUAL = {"main:step net:matmul": 5, "main:backward": 6, "main:log flush:write": 1}


def test_a_line_is_followed_though_it_moved():
    assert found(USUAL, USUAL | {"main:log flush:write": 5}) == {"flush:write": 4}


def test_an_edited_line_is_charged_only_what_it_added():
    new = {"main:step net:einsum": 9, "main:backward": 6, "main:log flush:write": 1}
    assert found(USUAL, new) == {"net:einsum": 4}


def test_a_renamed_function_is_not_blamed_for_another_lines_time():
    new = {"main:step model:matmul": 5, "main:backward": 6, "main:log flush:write": 4}
    assert found(USUAL, new) == {"flush:write": 3}


def test_a_cost_that_is_spread_over_callees_goes_to_their_caller():
    spread = {f"main:validate layer{n}:op": 1 for n in range(6)}
    assert found(USUAL, USUAL | spread) == {"main:validate": 6}


def test_an_even_slowdown_names_nothing():
    assert found(USUAL, {key: 1.5 * x for key, x in USUAL.items()}) == {}
    from_the_top = {f"<module>:main() {key}": x for key, x in USUAL.items()}
    assert found(from_the_top, {key: 1.5 * x for key, x in from_the_top.items()}) == {}


def test_too_few_samples_name_nothing():
    old, new = stacks({"f:a": 0.01, "g:b": 0.01}), stacks({"f:a": 0.014, "g:b": 0.01})
    assert grown_lines(old, new, 0.002) == []


def test_a_worker_is_charged_no_more_than_the_wait_for_it():
    def side(wait, work):
        [worker] = stacks({"load:decode": work})
        waiting = Stack(frames=[], seconds=wait, within="wait")
        return [*stacks(USUAL), waiting, worker.model_copy(update={"background": True})]

    [growth] = grown_lines(side(0, 2), side(3, 15), 0.002)
    assert (growth.frames[-1].text, growth.added) == ("decode", pytest.approx(3))


@given(st.lists(st.floats(0.01, 50), min_size=3, max_size=3))
def test_the_parts_never_exceed_the_whole(seconds):
    new = dict(zip(USUAL, seconds, strict=True))
    assert sum(found(USUAL, new).values()) <= max(0, sum(seconds) - 12) + 1e-5


def test_a_line_that_had_most_of_the_time_is_named_when_it_grows():
    old, new = stacks({"f:sleep": 0.5, "g:rest": 0.09}), stacks({"f:sleep": 3.6, "g:rest": 0.2})
    assert [x.frames[-1].text for x in grown_lines(old, new, 0.01)] == ["sleep"]
