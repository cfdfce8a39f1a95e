"""Reading a git repository without changing its tree, index or refs."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.scratch import lifeline, scratch_folder


@dataclass(frozen=True)
class Revision:
    tree: Path
    """The top of the user's working tree."""
    commit: str


def current_commit(folder: Path) -> str | None:
    """HEAD, with a `+` if tracked files have changed since; None outside a repository."""
    try:
        dirty = _git(folder, "status", "--porcelain", "--untracked-files=no")
        return _git(folder, "rev-parse", "--short=10", "HEAD") + ("+" if dirty else "")
    except HwbenchError:
        return None


def resolve(folder: Path, ref: str) -> Revision:
    tree = Path(_git(folder, "rev-parse", "--show-toplevel"))

    def find(name: str) -> str | None:
        try:
            return _git(tree, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
        except HwbenchError:
            return None

    # A CI checkout often has `origin/main` and no `main`.
    if commit := find(ref) or find(f"origin/{ref}"):
        return Revision(tree, commit)
    if _git(tree, "rev-parse", "--is-shallow-repository") == "true":
        raise HwbenchError(
            f"this shallow clone lacks {ref!r}. Fetch it with "
            "`git fetch --unshallow origin '+refs/heads/*:refs/remotes/origin/*'`, "
            "or give actions/checkout `fetch-depth: 0`"
        )
    raise HwbenchError(f"{tree} has no ref {ref!r}; if it is on a remote, fetch it first")


def export(revision: Revision, target: Path) -> None:
    """Write a commit's files, and its submodules' files, into a folder."""
    tree = revision.tree
    target.mkdir(parents=True, exist_ok=True)
    with scratch_folder() as scratch:
        index = str(scratch / "index")
        _git(tree, "read-tree", "--no-sparse-checkout", revision.commit, index=index)
        _git(tree, "checkout-index", "--all", f"--prefix={target}/", index=index)
    for entry in _git(tree, "ls-tree", "-rz", revision.commit).split("\0"):
        details, _, name = entry.partition("\t")
        if details.startswith("160000") and (tree / name / ".git").exists():
            export(Revision(tree / name, details.split()[2]), target / name)
    # Modules that an install generated inside a package, such as `_version.py`.
    ignored = _git(tree, "ls-files", "-zoi", "--exclude-standard", "--directory")
    for name in ignored.split("\0"):
        copy = target / name
        if name.endswith(".py") and copy.with_name("__init__.py").exists() and not copy.exists():
            shutil.copyfile(tree / name, copy)


def _git(folder: Path, *arguments: str, index: str | None = None) -> str:
    environ = os.environ | {"GIT_OPTIONAL_LOCKS": "0"}
    if index:
        environ["GIT_INDEX_FILE"] = index
    command = ["git", "-C", str(folder), "-c", "core.splitIndex=false", *arguments]
    try:
        done = subprocess.run(
            command,
            env=environ,
            capture_output=True,
            stdin=subprocess.DEVNULL,
            pass_fds=[lifeline()],
        )
    except OSError as error:
        raise HwbenchError(f"can't run git: {error}") from error
    if done.returncode:
        raise HwbenchError(f"git {arguments[0]} in {folder}: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout).removesuffix("\n")
