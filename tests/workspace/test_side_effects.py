"""Real runs of scripts that harm files, on each kind of machine."""

import json
import os
import sys
import textwrap
from pathlib import Path

import pytest
from mock_servers import S3, Server

SCRIPTS = Path(__file__).with_name("scripts")
QUICK = ["--hw-steps=20", "--hw-no-diagnosis"]
LOOP = """
import os, sys, time, torch
weight = torch.ones(1, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.01)
{before}
for step in range(150):
    time.sleep(0.004)
    weight.square().sum().backward()
    optimizer.step()
{after}
"""


def only(*kinds):
    return pytest.mark.parametrize("machine", kinds, indirect=True)


EVERY_MACHINE = only(pytest.param("root", marks=pytest.mark.exhaustive), "user", "no namespaces")


class Gate:
    """`hwbench run` in a repository, with a check that no file has changed afterwards."""

    def __init__(self, machine, snapshot, results):
        self.machine, self.project = machine, machine.project
        self.snapshot, self.results = snapshot, results
        self.watched = [machine.project.path, machine.home]

    def commit(self, script=None, before="", after=""):
        text = LOOP.format(before=textwrap.dedent(before), after=textwrap.dedent(after))
        self.project.write("train.py", (SCRIPTS / f"{script}.py").read_text() if script else text)
        self.project.write(".gitignore", "out/\n*.pt\n")
        self.project.commit()

    def run(self, *words, prefix=(), **variables):
        before = self.snapshot(*self.watched)
        command = [sys.executable, "-m", "pytest_hwbench.cli", "run", f"--hw-json={self.results}"]
        if "--compare-ref=main" in words:
            command.append("--hw-launches=2")
        self.done = self.machine.run(*prefix, *command, *QUICK, *words, **variables)
        assert self.snapshot(*self.watched) == before
        assert self.results.exists(), self.done.stderr
        [case] = json.loads(self.results.read_text())["cases"]
        assert self.done.returncode == (case["outcome"] == "failed"), self.done.stdout
        return case


@pytest.fixture
def gate(machine, snapshot, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    return Gate(machine, snapshot, tmp_path / "results.json")


@EVERY_MACHINE
def test_checkpoints_are_neither_deleted_nor_overwritten(gate):
    gate.project.write("conftest.py", "")
    gate.commit("keeps_newest")
    gate.project.write("out/checkpoint-90000/model.pt", "days of training")
    gate.project.write("out/last.pt", "days of training")
    case = gate.run("train.py")
    assert case["outcome"] == "passed", case["error"]
    assert case["measurement"]["launches"][0]["watch"]["checkpoints"] == 10


@EVERY_MACHINE
def test_what_is_saved_at_the_end_reaches_no_file(gate):
    gate.commit("saves_at_end")
    (gate.project.path / "out").mkdir()
    (gate.project.path / "out/model.safetensors").write_bytes(bytes(20 * 2**20))
    (runs := gate.project.path.parent / "runs").mkdir(exist_ok=True)
    (runs / "final.pt").write_text("days of training")
    gate.watched.append(runs)
    case = gate.run("train.py")
    if gate.machine.has_overlays:
        assert case["outcome"] == "passed", case["error"]
        assert case["measurement"]["launches"][0]["watch"]["has_exited"]
    else:
        assert case["outcome"] == "failed"
        assert f"tried to write {runs}/final.pt" in case["error"]
        assert f"--hw-writable {runs}" in case["error"]


@EVERY_MACHINE
def test_no_launch_resumes_from_anothers_checkpoint(gate):
    gate.commit("resumes")
    case = gate.run("--compare-ref=main", "--hw-threshold=50%", "train.py")
    assert case["outcome"] != "failed", gate.done.stdout
    sides = [case["measurement"], case["comparison"]["reference"]]
    assert {x["watch"]["checkpoints"] for side in sides for x in side["launches"]} == {6}


@EVERY_MACHINE
def test_each_side_reads_its_own_settings(gate):
    settings = gate.project.write("config.json", '{"log_gradients": false}')
    gate.commit("settings_by_path")
    settings.write_text('{"log_gradients": true}')
    case = gate.run("--compare-ref=main", "--hw-watch=0", "train.py", settings)
    assert case["verdict"] == "regressed", gate.done.stdout


@only("no namespaces")
def test_a_ref_that_reads_the_trees_file_fails_even_if_it_hides_the_error(gate):
    settings = gate.project.write("settings", "old")
    gate.commit(before=f"try: open({str(settings)!r})\nexcept OSError: pass")
    settings.write_text("new")
    case = gate.run("--compare-ref=main", "--hw-watch=0", "train.py")
    assert f"tried to read the working tree's version of {settings}." in case["error"]


@only("no namespaces")
def test_a_refused_write_in_a_thread_fails_the_case(gate):
    after = """
        import threading
        saver = threading.Thread(target=lambda: open("out/large.pt", "wb"))
        saver.start()
        saver.join()
    """
    gate.commit(after=after)
    (gate.project.path / "out").mkdir()
    (gate.project.path / "out/large.pt").write_bytes(bytes(11 * 2**20))
    assert f"tried to write {gate.project.path}/out/large.pt" in gate.run("train.py")["error"]


@only("user")
def test_renames_work_and_a_librarys_import_writes_nothing(gate, tmp_path):
    library = tmp_path / "site-packages/noisy.py"
    library.parent.mkdir()
    library.write_text("import os; open(os.path.expanduser('~/.noisy'), 'w').close()")
    before = """
        import noisy, tempfile
        os.rename("out/last", "out/previous")
        os.replace(tempfile.mkstemp()[1], "out/previous/state")
        assert os.listdir("out") == ["previous"] and len(os.listdir("out/previous")) == 2
    """
    gate.commit(before=before)
    gate.project.write("out/last/model.pt", "days of training")
    case = gate.run("--hw-watch=0", "train.py", PYTHONPATH=str(library.parent))
    assert case["outcome"] == "passed", case["error"]


@only("root")
def test_a_large_file_opens_for_appending_while_stacks_are_sampled(gate):
    """The overlay's copy takes longer than the time between two of the sampler's signals."""
    code = """
        from pytest_hwbench.worker import sampler
        sampler.start(".", sampler.PROFILE_PERIOD)
        print(open("large.log", "a").tell())
    """
    (gate.project.path / "large.log").write_bytes(b"x" * 2**27)
    command = gate.machine.python(textwrap.dedent(code))
    assert gate.machine.launch(f"timeout --signal=KILL 60 {command}").split() == [str(2**27)]


@only("root")
def test_a_writable_folder_gets_the_jobs_files(gate, tmp_path):
    gate.commit(before="open(f'{sys.argv[1]}/log', 'w').write('real')")
    case = gate.run("--hw-watch=0", "--hw-writable", tmp_path / "new", "train.py", tmp_path / "new")
    assert case["outcome"] == "passed", case["error"]
    assert (tmp_path / "new/log").read_text() == "real"


@only("user", "no namespaces")
def test_an_upload_is_held_back_and_the_results_say_so(gate, monkeypatch):
    before = """
        import boto3
        s3 = boto3.client("s3", endpoint_url=os.environ["MOCK_URL"])
        assert s3.get_object(Bucket="bucket", Key="data/real")["Body"].read() == b"real"
        s3.put_object(Bucket="bucket", Key="runs/first.pt", Body=b"untrained")
    """
    after = 's3.put_object(Bucket="bucket", Key="models/last.pt", Body=b"trained")'
    gate.commit(before=before, after=after)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    with Server(S3) as server:
        case = gate.run(
            "train.py",
            MOCK_URL=server.url,
            AWS_ACCESS_KEY_ID="not-an-id",
            AWS_SECRET_ACCESS_KEY="not-a-secret",
            AWS_DEFAULT_REGION="us-east-1",
            AWS_EC2_METADATA_DISABLED="true",
        )
    assert case["outcome"] == "passed", case["error"]
    assert server.writes == []

    first, last = "s3://bucket/runs/first.pt", "s3://bucket/models/last.pt"
    assert case["measurement"]["held_back"] == [last, first]
    terminal = " ".join(gate.done.stdout.split())
    assert f"uploads to {last}, {first} were held back" in terminal


@only("root")
def test_a_download_is_made_once_and_charged_to_neither_side(gate):
    after = """
        file = os.path.expanduser("~/.cache/torch/hub/model")
        if not os.path.exists(file):
            time.sleep(8)
            open(file, "w").close()
    """
    gate.commit(after=after)
    gate.watched.remove(gate.machine.home)
    launch = gate.run("train.py")["measurement"]["launches"][0]
    assert launch["watch"]["ending_seconds"] < 8


@only("root")
def test_a_full_disk_is_an_error_that_says_so(gate, tmp_path):
    gate.commit(after="try: torch.save(torch.ones(2**23), 'last.pt')\nexcept Exception: pass")
    (small := tmp_path / "small").mkdir()
    mounted = [
        "unshare",
        "-m",
        "sh",
        "-c",
        f'mount -t tmpfs -o size=14M x {small}; exec "$@"',
        "sh",
    ]
    case = gate.run("--compare-ref=main", "train.py", prefix=mounted, TMPDIR=str(small))
    assert f"the disk is full: a launch's files are kept in {small}" in case["error"]


def test_with_no_protection_a_script_runs_only_when_told_where_to_write(project, monkeypatch):
    from dataclasses import replace

    from pytest_hwbench import Case, HwbenchError
    from pytest_hwbench.worker.protocol import Command, Job
    from pytest_hwbench.workspace import private_files, protection
    from pytest_hwbench.workspace.side import Interpreter, Side

    monkeypatch.setattr(private_files, "protection", lambda _: protection.Protection("none"))
    job = Job(case=Case(), command=Command(words=["train.py"]))
    with pytest.raises(HwbenchError, match=r"can't protect your files.*--hw-writable out"):
        private_files.PrivateFiles(Side(interpreter=Interpreter.here(), job=job))
    told = replace(Interpreter.here(), writable=(str(project.path / "out"),))
    with private_files.PrivateFiles(Side(interpreter=told, job=job)) as files:
        assert not Path(files.interpreter.cwd).is_relative_to(project.path)
