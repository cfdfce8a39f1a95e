"""`git bisect`, in scratch repositories that borrow the user's objects and write none."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.workspace import git

Mark = Literal["good", "bad", "skip"]


class CommitRange:
    """The commits of a repository, among which one is searched for."""

    def __init__(self, tree: Path, scratch: Path) -> None:
        self.tree = tree
        self._scratch = scratch

    def describe(self, commit: str) -> str:
        return git.run(self.tree, "rev-list", "-1", "--oneline", commit)

    def parent(self, commit: str) -> str:
        return git.run(self.tree, "rev-parse", f"{commit}^")

    def between(self, good: str, bad: str) -> int:
        """How many commits could be the first bad one."""
        if good == bad:
            raise HwbenchError(f"GOOD and BAD are the same commit, {self.describe(good)}")
        base = git.run(self.tree, "merge-base", good, bad, check=False)
        if base == bad:
            raise HwbenchError("BAD is older than GOOD: name the older, faster commit first")
        if base != good:
            cure = f"try their merge base, {base[:10]}" if base else "is this a shallow clone?"
            raise HwbenchError(f"GOOD is not an ancestor of BAD: {cure}")
        return int(git.run(self.tree, "rev-list", "--count", f"{good}..{bad}"))

    def bisect(self, good: str, bad: str, judge: Callable[[str], Mark]) -> list[str]:
        """The commits that can be the first bad one, oldest first. Skips can leave several."""
        folder = self._scratch / "bisect"
        git.borrow(git.Revision(self.tree, bad), folder)
        git.run(folder, "bisect", "start", "--no-checkout", bad, good)
        judged = {bad}
        while True:
            listing = ["--reverse", "refs/bisect/bad", "--not", "--glob=refs/bisect/good-*"]
            suspects = git.run(folder, "rev-list", *listing).split()
            if judged.issuperset(suspects):
                return suspects
            commit = git.run(folder, "rev-parse", "BISECT_HEAD")
            if commit in judged:
                raise HwbenchError(f"git bisect stopped at {self.describe(commit)}")
            judged.add(commit)
            # git's status is not 0 once only skipped commits are left.
            git.run(folder, "bisect", judge(commit), commit, check=False)
