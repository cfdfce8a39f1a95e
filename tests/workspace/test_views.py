"""What any program sees and can change in a launch. These start no worker, and so no torch."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from pytest_hwbench.worker.private.relocation import Relocation

LARGE = 11 * 2**20
HARM = """
    echo new > small.txt; echo more >> out/log; echo new > out/large; truncate -s 0 out/large
    rm -r out/checkpoint; mv gone.txt moved.txt; chmod 600 small.txt; ln small.txt twin
    echo new > {project}/by-path.txt; echo new > {project}/small.txt; echo new > ../beside/final
    echo new > {home}/notes; echo new > ~/notes; rm -r {beside}; echo new > linked/final
    mkdir -p ~/.cache/tool; echo new > ~/.cache/tool/file; echo new > ~/.fresh
"""


@pytest.fixture
def files(machine, project, tmp_path):
    for name in ("small.txt", "gone.txt", "out/log", "out/checkpoint/model"):
        project.write(name, "old\n")
    (project.path / "out/large").write_bytes(bytes(LARGE))
    (machine.home / "notes").write_text("old\n")
    for beside in (project.path.parent / "beside", tmp_path / "elsewhere"):
        beside.mkdir(exist_ok=True)
        (beside / "final").write_text("old\n")
    (project.path / "linked").symlink_to(tmp_path / "elsewhere")
    return [project.path, machine.home, project.path.parent / "beside", tmp_path / "elsewhere"]


def test_no_way_of_writing_reaches_the_real_files(machine, files, snapshot):
    before = snapshot(*files)
    machine.launch(HARM.format(project=files[0], home=files[1], beside=files[2]))
    assert snapshot(*files) == before


def test_a_job_reads_back_its_writes_and_the_next_starts_afresh(machine, files):
    write = """
        echo a > small.txt; echo b >> out/log; echo c > out/new; rm -r out/checkpoint
        echo d > linked/final; mkdir -p ~/.cache/huggingface/datasets/rows
    """
    read = (
        "cat small.txt out/log linked/final ../beside/final; ls out ~/.cache/huggingface/datasets"
    )
    words = machine.launch([f"{write}\n{read}; echo ---", read]).split("---")
    assert words[0].split()[:5] == ["a", "old", "b", "d", "old"]
    assert {"new", "rows"} <= set(words[0].split())
    assert words[1].split()[-8:].count("old") + words[1].split()[:-8].count("old") == 4
    assert {"new", "rows", "checkpoint"} & set(words[1].split()) == {"checkpoint"}


def test_a_write_by_a_whole_path_works_only_with_overlays(machine, files):
    output = machine.launch(f"echo new > {files[2]}/final; cat {files[2]}/final; pwd")
    if machine.has_overlays:
        assert output.split() == ["new", str(machine.project.path)]
    else:
        assert "Permission denied\nold\n" in output


def test_large_data_is_not_copied(machine, files):
    output = machine.launch('wc -c < out/large; du -sxk --exclude=view "$TMPDIR"')
    size, kilobytes, _ = output.split()
    assert int(size) == LARGE
    assert int(kilobytes) * 1024 < LARGE


def test_writable_paths_and_downloads_are_real(machine, files):
    hub, models = "~/.cache/huggingface/hub", "~/.cache/torch/hub"
    command = f"echo new | tee out/large {files[2]}/final small.txt {hub}/blob {models}/weights"
    machine.launch(command, f"--writable={files[0]}/out", f"--writable={files[2]}/final")
    real = ["out/large", files[2] / "final", machine.home / hub[2:] / "blob"]
    real.append(machine.home / models[2:] / "weights")
    assert {(files[0] / path).read_text() for path in real} == {"new\n"}
    assert (files[0] / "small.txt").read_text() == "old\n"


def test_a_cache_that_holds_the_project_does_not_make_it_real(machine, files):
    machine.launch("echo new > small.txt", HF_HUB_CACHE=".")
    assert (files[0] / "small.txt").read_text() == "old\n"


def test_only_a_factory_keeps_its_compiled_code(machine, tmp_path):
    (cache := tmp_path / "extensions").mkdir()
    for name, options in {"script": [], "factory": ["--factory"]}.items():
        command = f'echo built > "$TORCH_EXTENSIONS_DIR/{name}" && echo wrote'
        assert machine.launch(command, *options, TORCH_EXTENSIONS_DIR=str(cache)) == "wrote\n"
    assert [path.name for path in cache.iterdir()] == ["factory"]


def test_a_write_deep_in_a_large_project_works(machine, project):
    for index in range(4000):
        project.write(f"source/{index % 40}/{index}.py", "")
    project.write("runs/2026/first/log", "old\n")
    assert machine.launch("echo new >> runs/2026/first/log; cat runs/*/*/log") == "old\nnew\n"


def test_a_local_service_is_within_reach(machine):
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as server:
        server.bind(f"{folder}/socket")
        server.listen()
        code = f"import socket; socket.socket(1).connect('{folder}/socket'); print('reached')"
        assert machine.launch(machine.python(code)) == "reached\n"


def test_files_in_shared_memory_are_private_with_overlays(machine):
    if not machine.has_overlays:
        pytest.skip("Landlock must allow all of /dev/shm")
    with tempfile.NamedTemporaryFile("w+", dir="/dev/shm") as file:
        assert machine.launch(f"echo new > {file.name}; cat {file.name}") == "new\n"
        assert file.read() == ""


@pytest.mark.skipif(os.geteuid() != 0, reason="needs to give files away")
def test_a_project_of_another_group_can_be_written(machine, files, snapshot):
    subprocess.run(["chgrp", "-R", "4242", files[0]], check=True)
    before = snapshot(*files)
    output = machine.launch("echo b >> out/log; echo c > out/checkpoint/new; cat out/log out/*/new")
    assert output.split() == ["old", "b", "c"]
    assert snapshot(*files) == before


def test_a_read_only_file_stays_so_for_an_ordinary_user(machine, files):
    if machine.kind != "user":
        pytest.skip("root may write any file")
    (files[0] / "small.txt").chmod(0o444)
    assert "Permission denied" in machine.launch("echo new > small.txt")


def test_nothing_is_left_in_the_temporary_folder(machine, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    machine.launch("mkdir -p out/a; touch out/a/b; chmod 0 out/a out", TMPDIR=str(scratch))
    assert list(scratch.iterdir()) == []


@pytest.fixture
def changed(project):
    """A working tree that differs from its commit in every way."""
    project.write(".gitignore", "data/\n*.bin\nlocal.py\nscratch/\n")
    for name in ("settings", "same", "removed/file", "became a folder", "package/__init__.py"):
        project.write(name, "ref\n")
    project.commit()
    shutil.rmtree(project.path / "removed")
    (project.path / "became a folder").unlink()
    ignored = ["data/train", "data/load.py", "local.py", "new/weights.bin", "package/_v/local.py"]
    for name in ["settings", "added", "became a folder/file", "new/notes", *ignored]:
        project.write(name, "tree\n")
    project.write("env/pyvenv.cfg", "tree\n")
    return project.path


def test_the_ref_sees_its_own_files_and_the_ignored_data(machine, changed, snapshot):
    before = snapshot(changed)
    listing = "find -L . -type f -not -path './.git/*' -not -name .gitignore | sort | xargs -d '\n'"
    harm = "echo new | tee settings data/train same > /dev/null; git status --porcelain same"
    output = machine.launch([harm, f"{listing} grep -H ."], "--ref=main")
    assert output.splitlines() == [
        " M same",
        "./became a folder:ref",
        "./data/train:tree",
        "./env/pyvenv.cfg:tree",
        "./new/weights.bin:tree",
        "./package/__init__.py:ref",
        "./removed/file:ref",
        "./same:ref",
        "./settings:ref",
    ]
    assert snapshot(changed) == before


def test_the_ref_never_reads_the_trees_changed_file(machine, changed):
    named = machine.launch(
        'cat "${1#*=}" "$SETTINGS"',
        "--ref=main",
        f"--argument=--config={changed}/settings",
        SETTINGS=f"{changed}/settings",
    )
    assert named.split() == ["ref", "ref"]
    output = machine.launch(f"cat {changed}/same {changed}/settings", "--ref=main")
    assert output.startswith("ref\n")
    assert output.endswith("ref\n" if machine.has_overlays else "Permission denied\n")


def test_a_writable_project_does_not_show_the_ref_the_trees_files(machine, changed):
    for writable in (changed, changed.parent):
        output = machine.launch("cat settings", "--ref=main", f"--writable={writable}")
        assert output == "ref\n"


def test_the_temporary_folder_may_be_in_the_project(machine, changed):
    (changed / "scratch").mkdir()
    command = "cat settings; echo new > same; cat same"
    output = machine.launch(command, "--ref=main", TMPDIR=str(changed / "scratch"))
    assert output.split() == ["ref", "new"]
    assert (changed / "same").read_text() == "ref\n"


def test_doctor_says_what_the_machine_gives(machine):
    code = "from pytest_hwbench.cli.doctor import _private_files as f; print(*f())"
    output = machine.run(sys.executable, "-c", code).stdout
    assert ("overlays: a launch" if machine.has_overlays else "Landlock and a mirror") in output


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/srv/app", "/m/app"),
        ("--config=/srv/app/a.json", "--config=/m/app/a.json"),
        ("/srv/app/lib:/srv/app", "/m/app/lib:/m/app"),
        ('{"path": "/srv/app"}', '{"path": "/m/app"}'),
        ("file:///srv/app/data", "file:///m/app/data"),
        ("/srv/app-2", "/srv/app-2"),
        ("/srv/app 2/file", "/srv/app 2/file"),
        ("/mnt/srv/app", "/mnt/srv/app"),
    ],
)
def test_relocation(text, expected):
    assert Relocation({Path("/srv/app"): Path("/m/app")})(text) == expected
