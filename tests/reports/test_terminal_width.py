import pytest
from report_data import case, five_cases, run

from pytest_hwbench.reports.tables import table, wrapped
from pytest_hwbench.reports.terminal import results_report

LONG = "test_" + "a_very_long_name_" * 6


@pytest.mark.parametrize("verbose", [False, True])
@pytest.mark.parametrize("columns", [60, 80, 120])
def test_tables_fit_and_keep_the_verdict(monkeypatch, columns, verbose):
    monkeypatch.setenv("COLUMNS", str(columns))
    results = run(*five_cases(), case(-0.3, name=LONG, data="hub"))
    blocks = results_report(results, verbose=verbose).split("\n\n")
    tables = [block for block in blocks if "\n--" in block]
    assert max(len(line) for block in tables for line in block.split("\n")) <= columns
    assert tables[0].split("\n")[0].split()[-2:] == ["change", "verdict"]
    assert ("cost/epoch" in "".join(tables)) == verbose


def test_a_wide_terminal_gets_every_column_and_whole_ids(monkeypatch):
    monkeypatch.setenv("COLUMNS", "220")
    first = results_report(run(*five_cases())).partition("\n\n")[0]
    assert "cost/epoch" in first
    assert "test_models.py::test_gpt2[v100-fp16-ws2]" in first


def test_a_cell_that_is_folded_loses_nothing(monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    lines = table([{"case": LONG, "n": "1"}], left=["case"]).split("\n")[2:]
    assert "".join(line.split()[0] for line in lines) == LONG


def test_a_failure_says_what_how_much_where_and_what_next_and_keeps_detail_for_v(monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    results = run(case(-0.2, notes=["Read 3 files."]))
    brief, whole = (results_report(results, verbose=each) for each in (False, True))
    assert "Read 3 files." in whole
    assert "Read 3 files." not in brief
    order = [brief.rindex(x) for x in ("regressed:", "20.0% slower", "-v adds data", "if intended")]
    assert order == sorted(order)


def test_on_a_terminal_prose_is_folded_and_commands_and_source_are_not(monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    whole = ["  diff:    | +" + "x = 1; " * 9, "  if intended: pytest " + "a b " * 20]
    text = ["a.py::b regressed: one thing is worse; so is another", "  where:   " + "word " * 8]
    assert wrapped("\n".join([*text, *whole]), True).split("\n") == [
        "a.py::b regressed:",
        "  one thing is worse",
        "  so is another",
        "  where:   word word word word word word",
        "           word word",
        *whole,
    ]
