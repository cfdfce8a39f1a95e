"""What the ref's processes import. These start no worker, and so no torch."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from pytest_hwbench import Case, HwbenchError
from pytest_hwbench.worker.private.view import Entry
from pytest_hwbench.worker.protocol import Job
from pytest_hwbench.workspace import checkout, git
from pytest_hwbench.workspace.private_files import PrivateFiles
from pytest_hwbench.workspace.protection import Protection, protection
from pytest_hwbench.workspace.side import Side

EVERY_PROCESS = """
import multiprocessing, subprocess, sys

def side():
    from {package}.model import SIDE
    print(SIDE, flush=True)

if __name__ == "__main__":
    side()
    worker = multiprocessing.get_context("spawn").Process(target=side)
    worker.start()
    worker.join()
    for env in (None, {{}}):
        subprocess.run([sys.executable, "-c", "import main; main.side()"], env=env)
"""


class Sides:
    """A project whose package says which side it is, and a real environment to install it in."""

    def __init__(self, project, tmp_path, monkeypatch, method):
        self.project, self.method = project, method
        monkeypatch.setattr(checkout, "protection", lambda _: Protection(method))
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "v"], check=True)
        self.python = tmp_path / "v/bin/python"
        [self.packages] = tmp_path.glob("v/lib/*/site-packages")
        monkeypatch.setattr(sys, "path", [*sys.path, str(self.packages)])

    def write(self, folder, package="mine", main=EVERY_PROCESS):
        self.project.write("main.py", main.format(package=package))
        self.project.write(f"{folder}/__init__.py", "")
        self.project.write(f"{folder}/model.py", "SIDE = 'ref'")
        self.project.commit()
        self.project.write(f"{folder}/model.py", "SIDE = 'candidate'")

    def copy(self, folder, name="mine", origin=None):
        shutil.copytree(self.project.path / folder, self.packages / name)
        if origin is not None:
            (info := self.packages / "mine-1.dist-info").mkdir()
            (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
            (info / "RECORD").write_text(f"{name}/__init__.py,,\n{name}/model.py,,\n")
            url = (self.project.path / origin).as_uri()
            (info / "direct_url.json").write_text(json.dumps({"url": url, "dir_info": {}}))

    def link(self, folder):
        (self.packages / "mine.pth").write_text(str(self.project.path / folder))

    def run_ref(self):
        """Run main.py in the ref's files, as a launch's process would be."""
        tree = self.project.path
        environ = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
        with checkout.Checkout.of(git.resolve(tree, "HEAD")) as ref, ref.kept_apart():
            given = replace(ref.interpreter(tree, environ, [str(tree)]), python=str(self.python))
            side = Side(interpreter=given, job=Job(case=Case(), factory=None))
            with PrivateFiles(side) as files:
                files.renew()
                ours = files.interpreter
                entry = Entry(view=files.view, folder=str(files.folder / "a"), role="server")
                command = ours.command("main", entry=entry)
                return subprocess.run(
                    command, cwd=ours.cwd, env=ours.environ, capture_output=True, text=True
                )


@pytest.fixture(params=["overlay", "none"])
def sides(project, tmp_path, monkeypatch, request):
    """With the ref at the project's own path, and in a mirror."""
    if request.param == "overlay" and protection(project.path).method != "overlay":
        pytest.skip("needs overlays")
    return Sides(project, tmp_path, monkeypatch, request.param)


@pytest.mark.parametrize(
    ("folder", "package", "install"),
    [
        ("src/mine", "mine", lambda x: x.link("src")),
        ("src/mine", "mine", lambda x: x.copy("src/mine", origin=".")),
        ("python/mine", "mine", lambda x: x.copy("python/mine", origin=".")),
        ("python/mine", "mine", lambda x: x.copy("python/mine", origin="python")),
        ("python/mine", "mine", lambda x: x.copy("python/mine")),
        ("lib/firm/mine", "firm.mine", lambda x: x.copy("lib/firm/mine", "firm/mine", ".")),
        ("lib/mine", "mine", lambda x: (x.project.git("mv", "lib", "src"), x.link("src"))),
    ],
    ids=["editable", "src", "python", "subproject", "wheel", "namespace", "moved"],
)
def test_every_process_of_the_ref_imports_the_refs_package(sides, folder, package, install):
    sides.write(folder, package)
    install(sides)
    done = sides.run_ref()
    assert done.stdout.split() == ["ref"] * 4, done.stderr


def test_a_copy_whose_source_is_not_found_is_refused(sides):
    sides.write("code")
    sides.copy("code", "mine", origin=".")
    done = sides.run_ref()
    assert done.stdout == ""
    assert "No module named 'mine' in the other ref" in done.stderr


def test_libraries_stay_as_they_are(sides):
    """One shares a project package's name, one is vendored and built, and one is a site hook."""
    sides.project.write("src/datasets/__init__.py", "NAME = 'project'")
    sides.project.write("vendor/built/__init__.py", "from built.compiled import NAME")
    code = "import datasets, built, sys; print(datasets.NAME, built.NAME, sys.hooked)"
    main = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {code!r}])"
    sides.write("src/mine", main=main)
    sides.copy("vendor/built", "built", origin="vendor")
    (sides.packages / "built/compiled.py").write_text("NAME = 'built'")
    (sides.packages / "datasets").mkdir()
    (sides.packages / "datasets/__init__.py").write_text("NAME = 'library'")
    (sides.packages / "hooks").mkdir()
    (sides.packages / "hooks/sitecustomize.py").write_text("import sys; sys.hooked = 'hooked'")
    (sides.packages / "a.pth").write_text(
        f"import sys; sys.path.insert(1, '{sides.packages}/hooks')"
    )
    done = sides.run_ref()
    assert done.stdout.split() == ["library", "built", "hooked"], done.stderr


@pytest.mark.parametrize(
    "code",
    [
        "import runpy; runpy.run_path(FILE)",
        "from importlib.machinery import SourceFileLoader as L; L('a', FILE).load_module()",
        "import subprocess, sys; subprocess.run([sys.executable, FILE])",
    ],
)
def test_the_trees_code_does_not_run_by_its_path(sides, code):
    file = sides.project.write("tool.py", "print('ref')")
    sides.write("mine", main=code.replace("FILE", repr(str(file))))
    file.write_text("print('candidate')")
    if sides.method == "overlay":
        done = sides.run_ref()
        assert done.stdout == "ref\n", done.stderr
    else:
        with pytest.raises(HwbenchError, match=re.escape(f"the working tree's version of {file}.")):
            sides.run_ref()


@pytest.mark.parametrize("sides", ["none"], indirect=True)
def test_an_install_that_lacks_the_change_under_test_is_refused(sides, tmp_path):
    from pytest_hwbench.workspace.sources import Sources

    sides.write("python/mine")
    sides.copy("python/mine", origin=".")
    git.export(git.resolve(sides.project.path, "HEAD"), tmp_path / "ref")
    sources = Sources(sides.project.path, tmp_path / "ref")
    sources.check_installed_is_current([])
    (sides.packages / "mine/model.py").write_text("SIDE = 'ref'")
    sources.check_installed_is_current([str(sides.project.path / "python")])
    with pytest.raises(HwbenchError, match=r"lacks your change to .*model.py. Install the"):
        sources.check_installed_is_current([])
