"""The simulated card itself, as torch meets it."""

from pathlib import Path

import pytest

from pytest_hwbench import HwbenchError
from pytest_hwbench.simulator import build
from pytest_hwbench.simulator.gpus import parse_gpus


def test_work_ends_later_than_its_launch(python_on):
    [found] = python_on(
        "a100,a100:slowdown=1.5",
        "-c",
        """
        import json, torch

        def milliseconds(work, stream=None):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda._sleep(700_000_000)  # So the host's own pace is in no figure.
            start.record()
            with torch.cuda.stream(stream):
                work()
            end.record()
            pending = not end.query()
            torch.cuda.synchronize()
            return [round(start.elapsed_time(end)), pending]

        def sleep():
            torch.cuda._sleep(140_000_000)

        x = torch.empty(16384, 16384, device="cuda", dtype=torch.half)
        found = {"sleep": milliseconds(sleep), "product": milliseconds(lambda: x @ x)}
        found["misplaced"] = milliseconds(sleep, torch.cuda.Stream())
        with torch.cuda.device(1):
            found["neighbour"] = milliseconds(sleep)
        found["values"] = [torch.tensor([3, 4]).cuda().tolist(), x.sum().item()]
        print(json.dumps(found))
        """,
    )
    assert found == {
        "sleep": [100, True],
        "product": [round(2 * 16384**3 / 312e9), True],
        "misplaced": [0, True],
        "neighbour": [150, True],
        "values": [[3, 4], 0],
    }


@pytest.mark.parametrize("allocator", ["", "expandable_segments:True"])
def test_processes_share_a_cards_memory_until_they_die(python_on, allocator):
    [found] = python_on(
        "v100",
        "-c",
        """
        import json, os, signal, torch

        def fits(gib):
            try:
                held.append(torch.empty(gib << 30, dtype=torch.uint8, device="cuda"))
            except torch.OutOfMemoryError:
                return False
            return True

        held = []
        if not (other := os.fork()):
            fits(10)
            os.kill(os.getpid(), signal.SIGSTOP)
        os.waitpid(other, os.WUNTRACED)
        found = [fits(10), fits(2)]
        os.kill(other, signal.SIGKILL)
        os.waitpid(other, 0)
        print(json.dumps([*found, fits(10), fits(4)]))
        """,
        PYTORCH_CUDA_ALLOC_CONF=allocator,
    )
    assert found == [False, True, True, False]


def test_a_call_that_is_not_simulated_fails(python_on):
    [[message]] = python_on(
        "a100",
        "-c",
        """
        import json, torch

        try:
            torch.cuda.Event(interprocess=True).ipc_handle()
        except RuntimeError as error:
            print(json.dumps([str(error)]))
        """,
    )
    assert "not supported" in message


def test_a_missing_compiler_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CC", "no-such-cc")
    with pytest.raises(HwbenchError, match="`no-such-cc` is not installed: install a C compiler"):
        build.nvml_library()


def test_a_library_is_built_once(monkeypatch):
    library = build.nvml_library()
    monkeypatch.setenv("CC", "no-such-cc")
    assert build.nvml_library() == library


def test_a_cpu_build_of_torch_is_named(monkeypatch, tmp_path):
    (tmp_path / "torch/lib").mkdir(parents=True)
    monkeypatch.setattr(build, "_package_folders", lambda name: [tmp_path / name])
    with pytest.raises(HwbenchError, match="is a CPU build: install a CUDA build"):
        build.cuda_library()


def test_a_machine_is_a_list_of_cards_and_their_faults():
    gpus = parse_gpus("2xV100, NVIDIA A100 80GB PCIe : throttled : slowdown=1.1")
    assert [(gpu.card.memory_gib, gpu.throttled, gpu.slowdown) for gpu in gpus] == [
        (16, False, 1),
        (16, False, 1),
        (80, True, 1.1),
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("v10", "did you mean 'v100'"),
        ("0xv100", "a whole number from 1"),
        ("99999999xv100", "limited to"),
        ("trn1", "only NVIDIA GPUs"),
        ("v100:throtled", "did you mean 'throttled'"),
        ("v100:slowdown", "slowdown takes a value"),
        ("v100:exclusive=0", "exclusive takes no value"),
        ("a100:mig=8", "at most 7"),
    ],
)
def test_a_wrong_machine_is_explained(text, words):
    with pytest.raises(HwbenchError, match=words):
        parse_gpus(text)


@pytest.mark.exhaustive
def test_no_operator_crashes_and_each_product_is_counted_or_named(python_on):
    sweep = Path(__file__).parents[1] / "counting/operator_sweep.py"
    found = python_on("a100", str(sweep), HWBENCH_COUNTING="1")
    assert len(found) > 600
    # These also use cuBLAS to add a bias, or for a last sum, which is no part of the formula.
    expected = ["conv_transpose2d", "conv_transpose3d", "bilinear"]
    differing = [each["operator"] for each in found if each["counted"] != each["asked"]]
    assert differing == [f"nn.functional.{name}" for name in expected]
