"""`hwbench explain`, on made-up GPU traces whose truth is known, and on a real profiler's."""

import gzip
import json

import pytest
import torch

from pytest_hwbench.cli import main


def span(category, name, start, length, **arguments):
    return {"ph": "X", "cat": category, "name": name, "ts": start, "dur": length, "args": arguments}


def launched(name, at, start, length):
    return [
        span("cuda_runtime", "cudaLaunchKernel", at, 1, correlation=at),
        span("kernel", name, start, length, correlation=at),
    ]


def trace(gemm=3000, reduce=2000, rank=0):
    """A step reads for 2 ms, computes, reduces for 1 ms beside that and then alone, and syncs."""
    events, start = [], 0
    for step in range(4):
        end = start + 2000 + gemm + reduce - 1000
        events += [
            span("user_annotation", f"ProfilerStep#{step}", start, end + 1000 - start),
            span("user_annotation", "enumerate(DataLoader)#__next__", start, 2000),
            *launched("void gemm<half>(int)", start + 2000, start + 2000, gemm),
            *launched("ncclKernel_AllReduce", start + 2010, start + 1000 + gemm, reduce),
            span("cuda_runtime", "cudaStreamSynchronize", start + 2020, end - start - 2020),
        ]
        start = end + 1000
    return {"traceEvents": events, "distributedInfo": {"rank": rank}}


@pytest.fixture
def explain(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def call(*paths, **files):
        for name, content in files.items():
            (tmp_path / name).write_text(json.dumps(content))
        status = main(["explain", *paths, *files, "--hw-json=out.json", "--hw-html=out.html"])
        traces = json.loads((tmp_path / "out.json").read_text())["traces"] if not status else None
        return traces, "".join(capsys.readouterr())

    return call


def test_a_step_is_divided_among_work_communication_and_the_causes_of_idleness(explain):
    [found], text = explain(a=trace())
    assert (found["steps"], found["step_seconds"]) == (4, 0.007)
    assert found["device_busy"] == pytest.approx(4 / 7, abs=1e-3)
    assert found["communication_seconds"] == 0.001
    assert (found["idle_seconds"]["input"], found["idle_seconds"]["host sync"]) == (0.002, 0.001)
    assert found["kernels"][0] == {"name": "void gemm<half>(int)", "seconds": 0.003, "calls": 1}
    assert "1 x gemm<half>\n" in text


def test_a_host_that_runs_ahead_does_not_shorten_the_step(explain):
    events = []
    for step in range(5):
        events.append(span("user_annotation", f"ProfilerStep#{step}", 1000 * step, 1000))
        events += launched("gemm", 1000 * step, 50_000 + 10_000 * step, 10_000)
    events.append(span("user_annotation", "ProfilerStep#5", 5000, 10))
    [found], _ = explain(a={"traceEvents": events})
    assert (found["steps"], found["step_seconds"], found["device_busy"]) == (5, 0.01, 1)


def test_two_traces_say_what_grew(explain):
    _, text = explain(a=trace(), b=trace(gemm=4400))
    pytest.LineMatcher(text.splitlines()).fnmatch_lines(
        ["a step: 7 -> 8.4 ms, +20.0%", "*+1.40 ms*computing*", "*+1.40 ms*gemm<half>"]
    )


def test_of_a_folder_the_rank_that_the_others_wait_for_is_shown(explain, tmp_path):
    (tmp_path / "ranks").mkdir()
    for rank, slow in enumerate([0, 2000, 0]):
        text = json.dumps(trace(3000 + slow, 4000 - slow, rank), indent=1).replace("\n", "\r\n")
        (tmp_path / f"ranks/{rank}.pt.trace.json.gz").write_bytes(
            gzip.compress(text.encode("utf-8-sig"))
        )
    found, text = explain("ranks")
    assert [each["rank"] for each in found] == [0, 1, 2]
    assert text.startswith("ranks/1.pt.trace.json.gz, rank 1: 9 ms a step")


def test_a_kernels_name_stays_text_on_the_page(explain, tmp_path):
    events = [span("user_annotation", "ProfilerStep#1", 0, 10), *launched("<script>a", 1, 2, 3)]
    explain(a={"traceEvents": events})
    assert "&lt;script&gt;a" in (tmp_path / "out.html").read_text()


WHOLE = json.dumps(trace()).encode()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", WHOLE[:-100], "a.json is cut off"),
        ("a.json.gz", gzip.compress(WHOLE)[:-100], "a.json.gz is cut off"),
        ("a.json.gz", WHOLE, "Not a gzipped file"),
        ("a.json", b'{"format": 3, "cases": []}', "is not a trace of torch.profiler's"),
        ("a.json", b"\x80\x02pickled", "a.json is not JSON"),
        ("a.json", b'{"traceEvents": [{"ph": "X", "name": "Paint"}]}', "no kernel and no operator"),
        ("a.json", WHOLE.replace(b"ProfilerStep", b"Other"), "shows no step"),
    ],
    ids=["cut", "cut gzip", "no gzip", "results", "binary", "a browser's", "no step"],
)
def test_a_damaged_or_foreign_file_gets_its_cause(explain, tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    found, text = explain(name)
    assert found is None
    assert cause in text


def test_a_real_trace_of_a_cpu_with_no_schedule(explain):
    weight = torch.ones(300, 300, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=1e-9)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for _ in range(6):
            (weight @ weight).sum().backward()
            optimizer.step()
    profile.export_chrome_trace("cpu.json.gz")
    [found], _ = explain("cpu.json.gz")
    assert found["steps"] == 5
    assert 0 < found["device_busy"] < 1
    assert {"aten::matmul", "aten::mm"} <= {each["name"] for each in found["kernels"]}
