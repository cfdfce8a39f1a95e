"""The page, in a real browser."""

import itertools
import shutil
from contextlib import contextmanager

import pytest
from report_data import HOSTILE, case, crashed, five_cases, many_cases, measurement, run, save

from pytest_hwbench.history.archive import read_archive
from pytest_hwbench.history.report import history_page
from pytest_hwbench.history.trends import history
from pytest_hwbench.records.counts import Prediction
from pytest_hwbench.records.judgement import Culprit, Policy
from pytest_hwbench.records.profile import Line
from pytest_hwbench.records.results import Edit
from pytest_hwbench.records.watch import Watch
from pytest_hwbench.reports.page import page
from pytest_hwbench.verdict import judge

# Playwright adds --headless, a new profile and --no-sandbox itself.
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        yield browser
        browser.close()


@pytest.fixture
def opened(browser, tmp_path):
    @contextmanager
    def visit(html):
        path = tmp_path / "report.html"
        path.write_text(html, encoding="utf-8")
        requests, complaints = [], []
        with browser.new_page(viewport={"width": 1280, "height": 800}, offline=True) as tab:
            tab.set_default_timeout(120_000)
            tab.on("request", lambda request: requests.append(request.url))
            tab.on("console", lambda message: complaints.append(message.text))
            tab.on("pageerror", complaints.append)
            tab.goto(path.as_uri())
            yield tab
        assert complaints == []
        assert set(requests) == {path.as_uri()}

    return visit


@pytest.fixture
def trends(tmp_path):
    def make(**how):
        for night in range(12):
            made = case(rate=100 if night < 6 else 85, night=night, **how)
            save(tmp_path / f"nights/{night}.json", run(made, night=night))
        (tmp_path / "nights/<b>torn.json").write_text("{")
        return history(read_archive(tmp_path / "nights"))

    return make


def draw(tab, section):
    """Scroll to a section's first chart, and return its traces once it is drawn."""
    chart = tab.locator(f"#{section} .chart:visible").first
    chart.scroll_into_view_if_needed()
    chart.locator(".scatterlayer .trace").first.wait_for(state="attached")
    return chart.evaluate("chart => chart.data")


def rows(tab):
    return tab.locator("#changes tbody tr:visible code").all_inner_texts()


def cards(tab):
    return tab.locator("#regressions [data-tags]:visible")


def test_a_red_pull_request(opened):
    line = Line(file="train.py", line=12, function="log", text="rows.sort()", span=(10, 14))
    culprit = Culprit(source=line, cost="0.1 -> 2.1 s", diff="@@ train.py:11 @@\n+    rows.sort()")

    def watched(speed, pause, commit):
        steps = [0.01] * 50 + [pause] + [0.01] * 49
        watch = Watch(start_up_seconds=2, first_steps=2, step_seconds=steps)
        side = measurement(speed, name="test_script", commit=commit)
        launches = [launch.model_copy(update={"watch": watch}) for launch in side.launches]
        return side.model_copy(update={"launches": launches})

    ours, theirs = watched(70, 2.01, "bad"), watched(100, 0.01, "good")
    comparison = judge.compare(theirs, ours, Policy(), "paired-steps", "main")
    judgement = comparison.judgement.model_copy(update={"culprits": [culprit]})
    worst = judge.conclude(ours, comparison.model_copy(update={"judgement": judgement}), Policy())

    with opened(page([run(*five_cases(), worst)])) as tab:
        assert tab.inner_text("h1") == "hwbench: 3 failed, 3 passed"
        first, second, crash = cards(tab).all_inner_texts()
        assert "test_gpt2[v100-fp16-ws2]" in second
        for text in ("30.0% slower", "train.py:12 in log", "+    rows.sort()", "--hw-accept"):
            assert text in first
        assert "--compare-ref=good" in first
        assert "hwbench bisect good bad -k" in first
        assert "SIGSEGV" in crash
        assert "pytest 'test_models.py::test_crash[cpu-fp32-ws1]'" in crash
        reference, slower = draw(tab, "regressions")
        assert (reference["x"][-1], slower["x"][-1], slower["y"][-1]) == (3, 5, 102)
        assert draw(tab, "scaling")[1]["x"] == [1, 2]
        assert "precision bf16 against fp16" in tab.inner_text("#hardware")

        tab.reload()
        tab.locator("nav a").first.focus()
        tab.keyboard.press("Enter")
        tab.keyboard.press("Tab")
        tab.keyboard.press("Enter")
        assert rows(tab) == [worst.id]
        assert tab.is_visible("#scaling .none")

        tab.click("#view a")
        tab.set_viewport_size({"width": 375, "height": 700})
        tab.wait_for_function("() => document.documentElement.scrollWidth <= 375")


def test_a_large_night_with_history(opened, tmp_path):
    for night in range(40):
        crept = case(rate=100 * 0.995 ** max(0, night - 10), name="test_creep", night=night)
        save(tmp_path / f"nights/{night}.json", run(crept, night=night))
    (tmp_path / "nights/<b>torn.json").write_text("{")
    trends = history(read_archive(tmp_path / "nights"))

    with opened(history_page([run(*many_cases())], trends)) as tab:
        assert tab.inner_text("h1") == "hwbench: 100 failed, 400 passed"
        assert "<b>torn.json is damaged" in tab.inner_text("#regressions")
        assert len(rows(tab)) == 25
        assert tab.evaluate("() => typeof Plotly") == "undefined"

        tab.select_option("[name=machine]", "Trainium 16 GiB on Xeon 8375C")
        tab.select_option("[name=outcome]", "failed")
        tab.click("#changes .more")
        filtered, address = rows(tab), tab.url
        assert len(filtered) == 50
        assert all("[trn1" in each for each in filtered + cards(tab).all_inner_texts())
        assert tab.is_visible("#history .none")
        comparison = tab.locator("#hardware article:visible").first.inner_text()
        assert (comparison.count("V100"), comparison.count("the reference")) == (1, 1)

        link = tab.locator("#changes tbody tr:visible a").nth(40)
        link.scroll_into_view_if_needed()
        top = tab.evaluate("() => scrollY")
        link.click()
        assert rows(tab) == [filtered[40]]
        assert cards(tab).count() == tab.locator("#scaling article:visible").count() == 1
        tab.go_back()
        tab.wait_for_function("top => Math.abs(scrollY - top) < 2", arg=top)
        assert (rows(tab), tab.url) == (filtered, address)
        assert tab.evaluate("() => document.activeElement.textContent") == filtered[40]

        tab.goto(address.partition("#")[0] + "#words=creep")
        headline = "Still 13.5% slower than on 2026-01-11: over 29 nights, to 2026-02-09"
        assert headline in cards(tab).inner_text()
        nightly, drawn = draw(tab, "regressions")
        assert drawn["y"] == pytest.approx([nightly["y"][10], nightly["y"][-1]], rel=0.01)

        tab.click("#view a")
        tab.evaluate("() => dispatchEvent(new Event('beforeprint'))")
        assert (len(rows(tab)), cards(tab).count()) == (500, 101)


def test_typing_finds_what_is_shown_and_moves_nothing(opened):
    with opened(page([run(*five_cases(), *many_cases(40))])) as tab:
        tab.fill("[name=words]", "t")
        tab.evaluate("() => scrollTo(0, 1500)")
        tab.keyboard.type("est_", delay=50)
        assert tab.evaluate("() => scrollY") == 1500
        tab.fill("[name=words]", "sigsegv")
        assert rows(tab) == [crashed().id]
        tab.fill("[name=words]", "trainium improved")
        assert rows(tab) == ["test_models.py::test_gpt2[trn1-bf16-ws1]"]


def test_a_command_is_copied_and_the_change_is_that_of_the_metric_that_failed(opened):
    larger = measurement(launch={"peak_memory_bytes": 3 * 2**29})
    comparison = judge.compare(measurement(), larger, Policy(), "paired-steps", "main")
    with opened(page([run(judge.conclude(larger, comparison, Policy()))])) as tab:
        assert tab.inner_text("[data-label=Change]").split() == ["+50.0%", "peak_memory_bytes"]
        command = tab.locator(".commands code").first.inner_text()
        tab.locator(".copy").first.click()
        tab.focus("[name=words]")
        tab.keyboard.press("Control+V")
        assert tab.input_value("[name=words]") == command


def test_the_labels_of_many_world_sizes_do_not_collide(opened):
    cases = [case(rate=100 * size**0.9, world_size=size) for size in (1, 2, 4, 8, 16, 32, 64)]
    with opened(page([run(*cases)])) as tab:
        draw(tab, "scaling")
        boxes = [label.bounding_box() for label in tab.locator("#scaling .textpoint").all()]
        assert len(boxes) == 7
        assert all(a["x"] + a["width"] <= b["x"] for a, b in itertools.pairwise(boxes))


def test_a_prediction_has_its_range_and_the_other_cards(opened):
    a100 = Prediction(card="A100", step_seconds=0.1, low=0.08, high=0.125)
    v100 = Prediction(card="V100", step_seconds=0.3, low=0.15, high=0.6, doubts=["no fp16"])
    counted = case().model_copy(update={"prediction": a100, "priced_cards": [v100, a100]})
    with opened(page([run(counted)])) as tab:
        first, second = tab.locator("#predictions tbody tr").all_inner_texts()
        assert "80 ms to 125 ms" in first
        assert "no fp16" in second


def test_hostile_text_stays_text(opened, trends):
    how = {"name": HOSTILE, "host": HOSTILE, "commit": HOSTILE, "data": f"local:{HOSTILE}"}
    slow = case(-0.2, against=HOSTILE, metrics={HOSTILE: 1}, **how)
    cases = [slow, case(world_size=2, **how), case(device="v100", **how), crashed(error=HOSTILE)]
    edits = [Edit(kind="removed", subject=HOSTILE, detail=HOSTILE)]
    with opened(history_page([run(*cases, errors=[HOSTILE], edits=edits)], trends(**how))) as tab:
        for section in ("steps", "scaling", "history"):
            draw(tab, section)
        tab.evaluate(
            "() => Plotly.Fx.hover(document.querySelector('#history .chart'),"
            " [{curveNumber: 0, pointNumber: 3}])"
        )
        assert HOSTILE in tab.text_content("#history .hovertext")
        for section in tab.locator("section").all():
            assert HOSTILE.partition(" [")[0] in section.locator("h3, code").first.inner_text()
        assert (
            tab.locator("main img, main a:not([href^='#']), main script:not([type])").count() == 0
        )
        assert tab.evaluate("() => window.hacked") is None
        tab.fill("[name=words]", "</script>")
        assert len(rows(tab)) == 4


def test_a_page_of_history_alone_leads_with_what_is_still_slower(trends):
    html = history_page([], trends())
    assert "1 of 1 series still slower" in html
    assert html.index("Still 15.0% slower") < html.index('id="history"')
    assert 'id="changes"' not in html


def test_long_traces_are_thinned():
    short, long = (len(page([run(case(steps=steps, jitter=0.1))])) for steps in (5, 20_000))
    assert long - short < 5_000
