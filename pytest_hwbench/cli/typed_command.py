"""What a command that a user typed is called, which is all that hwbench reads of it."""

from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path

from pytest_hwbench.cli.arguments import Parser
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.worker.boot import is_installed

_LAUNCHERS = ("torch.distributed.run", "torch.distributed.launch", "accelerate.commands.launch")


@dataclass(frozen=True)
class TypedCommand:
    """A command, and the script that gives its case a name."""

    words: list[str]
    file: Path | None
    """The first script or module of the project's that it names."""
    name: str
    """For the case's id, if there is no such file."""
    arguments: list[str]
    """The words after that script, or else after the program."""

    @classmethod
    def of(cls, words: list[str]) -> "TypedCommand":
        if not words:
            raise HwbenchError("name the command, as in `hwbench run train.py --lr 0.1`")
        if words[0] == "-m" and not module_file(module := "".join(words[1:2])):
            raise HwbenchError(f"there is no module {module} that can be run from {Path.cwd()}")
        if words[0].endswith(".py") and not Path(words[0]).is_file():
            raise HwbenchError(f"{words[0]} is not a file")
        for index, word in enumerate(words):
            file, rest = None, words[index + 1 :]
            if index and words[index - 1] in ("-m", "--module") and word not in _LAUNCHERS:
                file = module_file(word)
            elif word.endswith((".py", ".sh")) and Path(word).is_file():
                file = Path(word).absolute()
            if file:
                return cls(words, None if is_installed(file) else file, word, rest)
        return cls(words, None, Path(words[0]).name, words[1:])

    @property
    def is_bare(self) -> bool:
        """Whether it starts with a script or a module, and so means hwbench's own Python."""
        return self.words[0] == "-m" or self.words[0].endswith(".py")

    @property
    def precision(self) -> str | None:
        """That of `accelerate launch --mixed_precision`, which is a part of the case's id."""
        if [Path(word).name for word in self.words[:2]] != ["accelerate", "launch"]:
            return None
        parser = Parser(add_help=False, allow_abbrev=False)
        parser.add_argument("--mixed_precision", "--mixed-precision", nargs="?")
        own = self.words[: len(self.words) - len(self.arguments)]
        found = parser.parse_known_args(own)[0].mixed_precision
        return found if found in ("fp16", "bf16") else None


def module_file(name: str) -> Path | None:
    """The file that `python -m` would run, found without importing any of its packages."""
    top, *parts = name.split(".")
    if not all(part.isidentifier() for part in [top, *parts]):
        return None
    spec: ModuleSpec | None = PathFinder.find_spec(top, [str(Path.cwd())])
    if not (spec and spec.origin):  # A plain folder yields to an installed package.
        spec = find_spec(top) or spec
    for part in [*parts, "__main__"]:
        if spec and spec.submodule_search_locations is not None:
            spec = PathFinder.find_spec(part, list(spec.submodule_search_locations))
        elif part != "__main__":
            return None
    return Path(spec.origin) if spec and spec.origin and spec.origin.endswith(".py") else None
