import os

import pytest

from pytest_hwbench import HwbenchError
from pytest_hwbench.workspace import differences, git


def test_export_gives_the_commit_and_leaves_the_repository_alone(project, tmp_path):
    library = tmp_path / "library"
    library.mkdir()
    (library / "part.py").write_text("part")
    for command in (["init"], ["add", "."], ["commit", "-m", "part"]):
        project.git(*command, cwd=library)
    project.write("package/__init__.py", "old")
    project.write(".gitignore", "_version.py\ndata/\n")
    project.git("init", "--initial-branch=main")
    project.git("submodule", "add", str(library), "vendored")
    project.commit()
    project.write("package/__init__.py", "new")
    project.write("package/_version.py", "generated")
    project.write("data/big.py", "ignored")
    project.git("add", "package")

    def state():
        return {p: p.read_bytes() for p in project.path.rglob("*") if p.is_file()}

    before, target = state(), tmp_path / "the checkout"
    git.export(git.resolve(project.path / "package", "main"), target)
    assert git.current_commit(project.path).endswith("+")
    assert {p.name: p.read_text() for p in target.rglob("*.py")} == {
        "__init__.py": "old",
        "_version.py": "generated",
        "part.py": "part",
    }
    assert state() == before


def test_a_missing_ref_names_the_cure(project, tmp_path):
    for text in ("first", "second"):
        project.write("file", text)
        project.commit()
    clone = tmp_path / "clone"
    project.git("clone", "--depth=1", project.path.as_uri(), str(clone))
    with pytest.raises(HwbenchError, match=r"shallow clone lacks 'HEAD~1'.*fetch-depth: 0"):
        git.resolve(clone, "HEAD~1")
    with pytest.raises(HwbenchError, match="has no ref '--help'"):
        git.resolve(project.path, "--help")
    with pytest.raises(HwbenchError, match="not a git repository"):
        git.resolve(tmp_path, "main")


def add_library(project, tmp_path):
    """Commit a submodule, and return a function that commits a new text in its upstream."""
    library = tmp_path / "library"
    library.mkdir()
    project.git("init", cwd=library)

    def publish(text):
        (library / "part.py").write_text(text)
        project.git("add", ".", cwd=library)
        project.git("commit", "-m", text, cwd=library)

    publish("old")
    project.git("init", "--initial-branch=main")
    project.git("submodule", "add", library.as_uri(), "vendored")
    project.commit()
    return publish


@pytest.mark.parametrize("change", [["mv", "vendored", "elsewhere"], ["rm", "vendored"]])
def test_a_submodule_that_has_moved_or_gone_is_exported(project, tmp_path, change):
    add_library(project, tmp_path)
    project.git(*change)
    git.export(git.resolve(project.path, "main"), tmp_path / "ref")
    assert (tmp_path / "ref/vendored/part.py").read_text() == "old"


def test_a_commit_that_a_shallow_submodule_lacks_is_fetched(project, tmp_path):
    add_library(project, tmp_path)("new")
    project.git("submodule", "update", "--remote")
    project.git("mv", "vendored", "elsewhere")
    project.commit()
    clone = tmp_path / "clone"
    project.git("clone", "--recursive", "--shallow-submodules", str(project.path), str(clone))
    before = set(clone.rglob("*"))
    git.export(git.resolve(clone, "HEAD~"), tmp_path / "ref")
    assert (tmp_path / "ref/vendored/part.py").read_text() == "old"
    assert set(clone.rglob("*")) == before
    (tmp_path / "library").rename(tmp_path / "gone")
    with pytest.raises(HwbenchError, match=r"lacks it. Fetch it with `git -C .*elsewhere fetch"):
        git.export(git.resolve(clone, "HEAD~"), tmp_path / "again")


def test_a_hook_in_a_worktree_exports_the_same(project, tmp_path, monkeypatch):
    project.write("benchmarks/file", "text")
    add_library(project, tmp_path)
    linked = tmp_path / "linked"
    project.git("worktree", "add", "--detach", str(linked))
    project.git("submodule", "update", "--init", cwd=linked)
    monkeypatch.setenv("GIT_DIR", str(project.path / ".git/worktrees/linked"))
    monkeypatch.setenv("GIT_INDEX_FILE", str(project.path / ".git/worktrees/linked/index"))
    revision = git.resolve(linked / "benchmarks", "HEAD")
    git.export(revision, tmp_path / "ref")
    assert revision.tree == linked
    assert git.current_commit(linked / "benchmarks") == revision.commit[:10]
    assert (tmp_path / "ref/vendored/part.py").read_text() == "old"


def test_a_tree_whose_repository_only_the_variables_name(project, tmp_path, monkeypatch):
    project.write("folder/file", "text")
    project.commit()
    monkeypatch.setenv("GIT_DIR", str((project.path / ".git").rename(tmp_path / "apart")))
    monkeypatch.setenv("GIT_WORK_TREE", str(project.path))
    git.export(git.resolve(project.path / "folder", "main"), tmp_path / "ref")
    assert (tmp_path / "ref/folder/file").read_text() == "text"


def test_a_ref_shares_the_ignored_data_and_not_the_ignored_code(project, tmp_path, monkeypatch):
    """tests/workspace/test_views.py shows that the ref's writes to that data are private."""
    monkeypatch.setattr(differences, "_MOST_SEARCHED_FILES", 10)
    project.write(".gitignore", "data/\nout/\nimages/\n*.bin\nlocal.py\n")
    project.write("settings.bin", "the ref's")
    (outside := tmp_path / "outside").mkdir()
    (project.path / "beside").symlink_to(os.path.relpath(outside, project.path))
    (project.path / "was a link").symlink_to(outside)
    project.git("init")
    project.git("add", "--force", "settings.bin")
    project.commit()
    project.git("rm", "--cached", "settings.bin", "was a link")
    (project.path / "was a link").unlink()
    names = ["data/log", "data/load.py", "data/lib.so.1", "local.py", "settings.bin", "new/a.bin"]
    for name in [*names, "new/notes", "was a link/a.bin", *(f"images/{n}.py" for n in range(11))]:
        project.write(name, "the user's")
    (project.path / "out").mkdir()
    export = tmp_path / "deeper/ref"
    git.export(git.resolve(project.path, "HEAD"), export)
    found = differences.differences(project.path, export, shared=[])

    assert set(map(str, found.replaced)) == {"settings.bin", "was a link"}
    # A folder with as many files as images/ is taken for data, whatever their names.
    hidden = {"data/load.py", "data/lib.so.1", "local.py", "new/notes"}
    assert set(map(str, found.hidden)) == hidden
