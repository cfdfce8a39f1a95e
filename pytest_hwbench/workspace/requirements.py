"""Noticing that two refs ask for different training libraries, of which one set is installed."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet

_LIBRARIES = (
    *("torch", "torchaudio", "torchvision", "triton", "flash-attn", "xformers"),
    *("torch-xla", "torch-neuronx", "neuronx-cc"),
    *("accelerate", "deepspeed", "lightning", "pytorch-lightning", "timm", "transformers"),
)
_FILES = (
    *("*requirements*.txt", "requirements/*.txt", "*constraints*.txt", "environment.y*ml"),
    *("pyproject.toml", "setup.py", "setup.cfg", "*.lock", "pylock*.toml"),
)
# As pip writes it, `torch[extra]>=2.9,<3`; or as a lock file does, on two lines.
_REQUIREMENT = r"(?<![\w.-]){}(?:\[[\w, -]*\])? *\(?((?:[=<>!~]=*[ ]*\d[\w.*+!]*[, ]*)+)"
_LOCKED = r'^name = "{}"\nversion = "([^"]+)"'


def changes(tree: Path, checkout: Path, folders: Iterable[Path]) -> Iterator[str]:
    """Each changed requirement that rules out the installed version on one side or the other.

    `folders` are where to look, from the top of the tree and of the ref's checkout.
    """
    names = {
        path.relative_to(checkout)
        for folder in folders
        for pattern in _FILES
        for path in (checkout / folder).glob(pattern)
    }
    for name in sorted(names):
        texts = [_read(top / name) for top in (checkout, tree)]
        for library in _LIBRARIES if texts[0] != texts[1] else ():
            old, new = (_specifiers(text, library) for text in texts)
            with suppress(metadata.PackageNotFoundError):
                installed = metadata.version(library)
                if not all(each.contains(installed, prereleases=True) for each in old ^ new):
                    before, now = (" or ".join(sorted(map(str, x))) or "any" for x in (old, new))
                    yield f"{name} changes {library} from {before} to {now} ({installed} is here)"


def _read(path: Path) -> str:
    text = path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
    return re.sub(r"(?m)(^|\s)#.*", "", text)


def _specifiers(text: str, library: str) -> set[SpecifierSet]:
    name, flags = library.replace("-", "[-_]"), re.IGNORECASE | re.MULTILINE
    written = re.findall(_REQUIREMENT.format(name), text, flags)
    locked = [f"=={version}" for version in re.findall(_LOCKED.format(name), text, flags)]
    found = set()
    for each in [*written, *locked]:
        with suppress(InvalidSpecifier):
            found.add(SpecifierSet(each))
    return found
