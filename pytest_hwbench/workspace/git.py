"""Reading a git repository without changing its tree, index or refs."""

import glob
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.scratch import lifeline, scratch_folder

_SUBMODULE_MODE = "160000"
_SETTINGS = ("GIT_CONFIG_COUNT", "GIT_CONFIG_PARAMETERS")


@dataclass(frozen=True)
class Revision:
    """A commit of the user's repository."""

    tree: Path
    """The top of the user's working tree."""
    commit: str


def current_commit(folder: Path, apart_from: Path | None = None) -> str | None:
    """HEAD, with a `+` if tracked files have changed since; None outside a repository.

    `apart_from` is a folder whose files are no part of the code, as the baselines are not.
    """
    try:
        tree = Path(run(folder, "rev-parse", "--show-toplevel"))
        paths = ["."]
        if apart_from and tree in apart_from.resolve().parents:
            inside = glob.escape(str(apart_from.resolve().relative_to(tree)))
            paths.append(f":(exclude,glob){inside}/*/*.json")
        dirty = run(tree, "status", "--porcelain", "--untracked-files=no", "--", *paths)
        return run(tree, "rev-parse", "--short=10", "HEAD") + ("+" if dirty else "")
    except HwbenchError:
        return None


def recorded_revision(folder: Path, commit: str | None) -> Revision:
    """The commit that a baseline names. The error says why it can't be had, and how to mend it."""
    cure = "commit your changes, and save the baseline again"
    if commit and commit.endswith("+"):
        raise HwbenchError(f"the baseline was saved with uncommitted changes: {cure}")
    if not re.fullmatch("[0-9a-f]{7,64}", commit or ""):
        raise HwbenchError(f"the baseline was saved outside a git repository: {cure}")
    tree = Path(run(folder, "rev-parse", "--show-toplevel"))
    # Not by `resolve`, since a pull request could push a branch or a tag of that name.
    for name in run(tree, "rev-parse", f"--disambiguate={commit}").split():
        if run(tree, "cat-file", "-t", name) == "commit":
            return Revision(tree, name)
    raise HwbenchError(
        f"this clone lacks the commit {commit}: fetch all of its history (`fetch-depth: 0`), or "
        "save the baseline again at a commit that is on your main branch"
    )


def resolve(folder: Path, ref: str) -> Revision:
    tree = Path(run(folder, "rev-parse", "--show-toplevel"))

    def find(name: str) -> str | None:
        try:
            return run(tree, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
        except HwbenchError:
            return None

    # A CI checkout often has `origin/main` and no `main`.
    if commit := find(ref) or find(f"origin/{ref}"):
        return Revision(tree, commit)
    if run(tree, "rev-parse", "--is-shallow-repository") == "true":
        raise HwbenchError(
            f"this shallow clone lacks {ref!r}. Fetch it with "
            "`git fetch --unshallow origin '+refs/heads/*:refs/remotes/origin/*'`, "
            "or give actions/checkout `fetch-depth: 0`"
        )
    raise HwbenchError(f"{tree} has no ref {ref!r}; if it is on a remote, fetch it first")


def export(revision: Revision, target: Path) -> None:
    """Write a commit's files, and its submodules' files, into a folder."""
    tree = revision.tree
    _export(tree, revision.commit, target, _Submodules(tree), tree)
    # Modules that an install generated inside a package, such as `_version.py`.
    for file in ignored(tree):
        copy = target / file.relative_to(tree)
        if file.suffix == ".py" and copy.with_name("__init__.py").exists() and not copy.exists():
            shutil.copyfile(file, copy)


def ignored(tree: Path) -> Iterator[Path]:
    """The outermost files and folders that git ignores, in a tree and in its submodules."""
    for folder in [tree, *_checked_out(tree)]:
        listing = run(folder, "ls-files", "-zoi", "--exclude-standard", "--directory")
        paths = {folder / name for name in listing.split("\0") if name}
        yield from sorted(path for path in paths if paths.isdisjoint(path.parents))


def borrow(revision: Revision, target: Path) -> None:
    """Make a folder a repository at a commit. It reads the tree's objects, and writes none."""
    source = revision.tree
    target.mkdir(parents=True, exist_ok=True)
    _init(target, run(source, "rev-parse", "--show-object-format"))
    common = source / run(source, "rev-parse", "--git-common-dir")
    # In an overlay, this list hides the tree's own.
    listed = common / "objects/info/alternates"
    further = listed.read_bytes() if listed.exists() else b""
    (target / ".git/objects/info/alternates").write_bytes(
        bytes(common / "objects") + b"\n" + further
    )
    for name in ("shallow", "info/exclude"):
        if (common / name).exists():
            (target / ".git" / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(common / name, target / ".git" / name)
    run(target, "update-ref", "HEAD", revision.commit)
    run(target, "read-tree", revision.commit)


def unbound_environ(environ: Mapping[str, str] | None = None) -> dict[str, str]:
    """Without GIT_DIR and its like, which a hook sets, and which lead to the user's repository."""
    given = os.environ if environ is None else environ
    return {name: value for name, value in given.items() if name not in _binding_variables()}


def run(folder: Path, *arguments: str, check: bool = True, **variables: str | Path) -> str:
    """Run git on the repository that holds a folder, and return its output."""
    environ = unbound_environ() | _detached_tree(folder) | {k: str(v) for k, v in variables.items()}
    done = _start(["-C", str(folder), "-c", "core.splitIndex=false", *arguments], environ)
    if check and done.returncode:
        raise HwbenchError(f"git {arguments[0]} in {folder}: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout).removesuffix("\n")


def _start(arguments: list[str], environ: Mapping[str, str]) -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(
            ["git", *arguments],
            env={**environ, "GIT_OPTIONAL_LOCKS": "0", "GIT_TERMINAL_PROMPT": "0"},
            capture_output=True,
            stdin=subprocess.DEVNULL,
            pass_fds=[lifeline()],
        )
    except OSError as error:
        raise HwbenchError(f"can't run git: {error}") from error


@cache
def _binding_variables() -> set[str]:
    names = _start(["rev-parse", "--local-env-vars"], os.environ).stdout.decode().split()
    return set(names).difference(_SETTINGS)


def _detached_tree(folder: Path) -> dict[str, str]:
    """GIT_DIR and GIT_WORK_TREE, where nothing else leads from a folder to its repository."""
    names = ("GIT_DIR", "GIT_WORK_TREE")
    found = {name: str(Path(os.environ[name]).resolve()) for name in names if name in os.environ}
    inside = len(found) == 2 and folder.resolve().is_relative_to(found["GIT_WORK_TREE"])
    return found if inside and not (folder / ".git").exists() else {}


def _init(folder: Path, hashing: str) -> None:
    run(folder, "init", "--quiet", "--template=", f"--object-format={hashing}")
    run(folder, "config", "core.hooksPath", os.devnull)
    run(folder, "config", "core.fsmonitor", "false")


def _checked_out(tree: Path) -> Iterator[Path]:
    """The submodules that are checked out in a tree, at any depth."""
    for name, _ in _submodule_entries(run(tree, "ls-files", "-sz")):
        if (tree / name / ".git").exists():
            yield tree / name
            yield from _checked_out(tree / name)


def _submodule_entries(listing: str) -> Iterator[tuple[str, str]]:
    """Each submodule's path, and the last field before it, in the output of ls-tree or ls-files."""
    for entry in listing.split("\0"):
        details, _, name = entry.partition("\t")
        if details.startswith(_SUBMODULE_MODE):
            yield name, details.split()[2]


class _Submodules:
    """The repositories of a tree's submodules, those that have moved or gone included."""

    def __init__(self, tree: Path) -> None:
        self._in_use = {
            folder: Path(run(folder, "rev-parse", "--absolute-git-dir"))
            for folder in _checked_out(tree)
        }
        self._all = list(self._in_use.values())
        for own in set(run(tree, "rev-parse", "--git-dir", "--git-common-dir").splitlines()):
            for folder, folders, files in os.walk(tree / own / "modules"):
                if "HEAD" in files and "objects" in folders:
                    self._all.append(Path(folder))
                    folders[:] = {"modules"}.intersection(folders)

    def holding(self, commit: str) -> Path | None:
        def holds(each: Path) -> str:
            return run(each, "cat-file", "-t", commit, check=False, **_bound(each, each))

        return next(filter(holds, self._all), None)

    def in_use(self, path: Path, name: str) -> Path | None:
        """The folder of the submodule with this path or name, if it is checked out."""
        found = self._in_use.items()
        return next((x for x, own in found if x == path or own.match(f"modules/{name}")), None)


def _bound(repository: Path, work_tree: Path) -> dict[str, Any]:
    return {"GIT_DIR": repository, "GIT_WORK_TREE": work_tree}


def _export(
    folder: Path, commit: str, target: Path, submodules: _Submodules, place: Path, **bound: Any
) -> None:
    """`place` is where the user's tree has, or had, these files."""
    target.mkdir(parents=True, exist_ok=True)
    with scratch_folder() as scratch:
        variables = {"GIT_INDEX_FILE": scratch / "index", **bound}
        run(folder, "read-tree", "--no-sparse-checkout", commit, **variables)
        run(folder, "checkout-index", "--all", f"--prefix={target}/", **variables)
    for path, wanted in _submodule_entries(run(folder, "ls-tree", "-rz", commit, **bound)):
        with ExitStack() as stack:
            repository = submodules.holding(wanted)
            if not repository and (clone := submodules.in_use(place / path, _name(target, path))):
                repository = _fetch(clone, wanted, stack.enter_context(scratch_folder()))
            if repository:  # Or else it was never initialised.
                inner = target / path
                _export(inner, wanted, inner, submodules, place / path, **_bound(repository, inner))


def _name(checkout: Path, path: str) -> str:
    """A submodule's name, which stays the same when its path changes."""
    query = ["--file=.gitmodules", "--name-only", "--fixed-value", "--get-regexp", r"\.path$", path]
    key = run(checkout, "config", *query, check=False)
    return key.removeprefix("submodule.").removesuffix(".path") or path


def _fetch(clone: Path, commit: str, scratch: Path) -> Path:
    """Fetch a commit that a submodule's clone lacks, as a shallow one may, into a new one."""
    try:
        _init(scratch, run(clone, "rev-parse", "--show-object-format"))
        url = run(clone, "remote", "get-url", "origin")
        run(scratch, "fetch", "--quiet", "--depth=1", "--end-of-options", url, commit)
    except HwbenchError as error:
        cure = shlex.join(["git", "-C", str(clone), "fetch", "origin", commit])
        raise HwbenchError(
            f"the ref needs commit {commit[:10]} of the submodule {clone}, which lacks it. "
            f"Fetch it with `{cure}`\n{error}"
        ) from None
    return scratch / ".git"
