import pytest

from pytest_hwbench.diagnosis.hunks import edits_first, hunk
from pytest_hwbench.records.judgement import Culprit
from pytest_hwbench.records.profile import Line

OLD = "def first():\n    return 1\n" + "\n" * 8 + "def second():\n    x = 2\n    return x\n"


def line(function, number, span):
    return Line(file="a.py", line=number, function=function, span=span)


@pytest.fixture
def trees(tmp_path):
    def write(new):
        for name, text in (("old", OLD), ("new", new)):
            (tmp_path / name).mkdir()
            (tmp_path / name / "a.py").write_text(text)
        return tmp_path / "old", tmp_path / "new"

    return write


def test_only_a_hunk_in_the_function_or_a_caller_is_shown(trees):
    both = trees(OLD.replace("x = 2", "x = slow()"))
    first, second = line("first", 2, (1, 2)), line("second", 13, (11, 13))
    wanted = "@@ a.py:10 @@\n \n def second():\n-    x = 2\n+    x = slow()\n     return x"
    assert (hunk(*both, [second]), hunk(*both, [first, second])) == (wanted, wanted)
    assert hunk(*both, [first]) is None


def test_line_endings_and_a_bom_are_no_change(trees):
    assert hunk(*trees("\ufeff" + OLD.replace("\n", "\r\n")), [line("first", 2, (1, 2))]) is None


def test_an_edited_line_comes_before_its_caller_and_keeps_the_hunk():
    train = line("<module>", 22, (1, 22)).model_copy(update={"text": "trainer.train()"})
    edited = line("on_step_end", 18, (16, 18)).model_copy(update={"text": "log(weights)"})
    diff = "@@ train.py:17 @@\n     step += 1\n+    log(weights)"
    caller = Culprit(source=train, cost="", diff=diff)
    found = edits_first([caller, Culprit(source=edited, cost="", diff=diff, callers=[train])])
    assert [(each.source, each.diff) for each in found] == [(edited, diff), (train, None)]
