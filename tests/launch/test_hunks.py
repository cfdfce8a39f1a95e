import pytest

from pytest_hwbench.diagnosis.hunks import hunk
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
