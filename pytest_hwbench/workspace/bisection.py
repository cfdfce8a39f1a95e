"""Searching a range of commits, or of a package's releases, for the first bad one."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

from packaging.version import InvalidVersion, Version

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.workspace import git

Mark = Literal["good", "bad", "skip"]


class CommitRange:
    """`git bisect`, in a scratch repository that borrows the user's objects and writes none."""

    noun = "commit"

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


class ReleaseRange:
    """A package's releases, by their versions."""

    noun = "release"

    def __init__(self, name: str, releases: list[str]) -> None:
        """`releases` are oldest first."""
        self._name = name
        self._releases = releases
        self._skipped: set[str] = set()

    def find(self, text: str) -> str:
        """A version as the index spells it."""
        try:
            return next(each for each in self._releases if Version(each) == Version(text))
        except (InvalidVersion, StopIteration):
            newest = ", ".join(self._releases[:-6:-1])
            raise HwbenchError(
                f"{self._name} has no release {text} for this Python; the newest are {newest}"
            ) from None

    def describe(self, release: str) -> str:
        return f"{self._name} {release}"

    def parent(self, release: str) -> str:
        """The last one before it that was not skipped."""
        earlier = self._releases[: self._releases.index(release)]
        return next(each for each in reversed(earlier) if each not in self._skipped)

    def between(self, good: str, bad: str) -> int:
        count = self._releases.index(bad) - self._releases.index(good)
        if count <= 0:
            raise HwbenchError("BAD is not newer than GOOD: name the older, faster release first")
        return count

    def bisect(self, good: str, bad: str, judge: Callable[[str], Mark]) -> list[str]:
        """The releases that can be the first bad one, oldest first."""
        releases = self._releases
        low, high = releases.index(good), releases.index(bad)
        while open_ := [x for x in range(low + 1, high) if releases[x] not in self._skipped]:
            middle = open_[len(open_) // 2]
            match judge(releases[middle]):
                case "good":
                    low = middle
                case "bad":
                    high = middle
                case "skip":
                    self._skipped.add(releases[middle])
        return releases[low + 1 : high + 1]
