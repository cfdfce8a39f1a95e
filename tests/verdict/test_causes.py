from pytest_hwbench.records.judgement import Policy
from pytest_hwbench.verdict.judge import compare


def profile(slowness, backward, norm, calls=2, syncs=0, breaks=0):
    phases = {"input": 0.01, "forward": 0.03, "backward": backward, "optimizer": 0.01}
    operator = {
        "phase": "backward",
        "name": "aten::norm",
        "seconds": norm * slowness,
        "calls": calls,
    }
    return {
        "phases": {name: seconds * slowness for name, seconds in phases.items()},
        "operators": [operator],
        "host_syncs": syncs,
        "graph_breaks": breaks,
        "ranks": [{"host": "a", "own_seconds": sum(phases.values()) * slowness}],
    }


def test_a_profile_from_a_slower_moment_still_points_to_what_grew(measured):
    old = measured([0.1] * 5, profile=profile(1, 0.05, 0.01))
    new = measured([0.112] * 5, profile=profile(1.4, 0.062, 0.02, calls=4, syncs=2, breaks=1))
    assert compare(old, new, Policy(), "paired-steps", "main").judgement.causes == [
        "backward +12.0 ms per step; aten::norm +10.0 ms (2 -> 4 calls)",
        "graph breaks: 0 -> 1",
        "host syncs: 0 -> 2 per step",
    ]


def test_unchanged_code_gets_no_diagnosis(measured):
    old = measured([0.1] * 5, profile=profile(1, 0.05, 0.01))
    new = measured([0.1] * 5, profile=profile(1, 0.06, 0.02))
    assert compare(old, new, Policy(), "paired-steps", "main").judgement.causes == []


def test_counts_beside_the_times_explain_a_timed_regression(measured):
    def counted(seconds, copied):
        line = {"file": "m.py", "line": 7, "function": "f", "text": "x.clone()", "span": (1, 9)}
        site = {"operator": "aten::clone", "module": "", "source": line, "calls": 1}
        site |= {"backward": False, "half": False, "counts": {"bytes_moved": copied}}
        counts = {"totals": {"bytes_moved": 2**21 + copied}, "sites": [site]}
        counts["kernels"] = [{"kind": "copy", "bytes": copied}]
        return measured([seconds] * 5, profile=profile(1, 0.05, 0.01) | {"counts": counts})

    found = compare(counted(0.1, 0), counted(0.12, 2**21), Policy(), "paired-steps", "main")
    assert "counted per step: memory traffic 2 -> 4 MiB (+100.0%)" in found.judgement.causes
    assert str(found.judgement.culprits[0]).startswith("m.py:7 in f: aten::clone")
