import pytest

from pytest_hwbench import HwbenchError
from pytest_hwbench.launch import git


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
