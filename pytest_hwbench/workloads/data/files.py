"""Telling data files from the others in a folder, and reading their lines."""

import bz2
import gzip
import io
import json
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from pytest_hwbench.errors import HwbenchError

IMAGE_FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "JPEG2000", "MPO", "PNG", "PPM", "TIFF", "WEBP")
OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
LFS_POINTER = "version https://git-lfs.github.com/spec/"

LITTER = re.compile(  # what editors, file managers and downloads leave behind
    r"""(\.|~\$).* | .*~ | \#.*\# | __MACOSX | __pycache__ | @eaDir | thumbs\.db | desktop\.ini
    | .*[.:](bak|orig|old|swp|tmp|save|part|crdownload|lock|zone\.identifier)""",
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)
NOT_DATA = re.compile(  # a download's documents, scripts, archives and metadata
    r"""readme([^a-z].*)? | (licen[cs]e|copying|citation|changelog)([-.].*)? | (?-i:LICEN[CS]E_.*)
    | (dataset_infos?|dataset_dict|state)\.json | cache-[0-9a-f]+\.arrow
    | .*\.(py|sh|ipynb|ya?ml|toml|log|md5|sha\d+|dvc|pdf|docx?|xlsx?|zip|tar|tgz|7z|rar)""",
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)


def listing(folder: Path | str) -> list[os.DirEntry[str]]:
    """All that a folder holds, in order."""
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=lambda entry: entry.name)
    except OSError as error:
        raise HwbenchError(f"{folder}: {error.strerror}") from error


def subfolders(folder: Path) -> list[Path]:
    return [Path(x) for x in listing(folder) if x.is_dir() and not LITTER.fullmatch(x.name)]


def data_files(folder: Path, *, nested: bool = False) -> list[Path]:
    """The files that may hold text, tables or arrays. An archive yields to its unpacked copy."""
    names = dict.fromkeys(entry.name for entry in listing(folder) if not entry.is_dir())
    files = [
        folder / name
        for name in names
        if not (LITTER.fullmatch(name) or NOT_DATA.fullmatch(unpacked(name)) or is_image(name))
        and (unpacked(name) == name or unpacked(name) not in names)
    ]
    for child in subfolders(folder) if nested else ():
        files += data_files(child, nested=True)
    return files


def unpacked(name: str) -> str:
    """A file's name without the suffix of its compression."""
    stem, dot, suffix = name.rpartition(".")
    return stem if dot + suffix.lower() in OPENERS else name


def is_image(name: str) -> bool:
    return name.lower().endswith(_image_suffixes()) and not LITTER.fullmatch(name)


def holds_images(folder: Path, *, nested: bool = False) -> bool:
    return any(is_image(entry.name) for entry in listing(folder)) or (
        nested and any(holds_images(child, nested=True) for child in subfolders(folder))
    )


def numbered_lines(file: Path) -> Iterator[tuple[int, str]]:
    number = 0
    try:
        with OPENERS.get(file.suffix.lower(), open)(file, "rb") as data:
            # Decoding alone would let UTF-16 without a BOM through, since it is valid UTF-8.
            encoding = json.detect_encoding(data.peek(4))
            if not encoding.startswith("utf-8"):
                raise _not_text(file, 1, f"it looks like {encoding.upper()}")
            with io.TextIOWrapper(data, encoding="utf-8-sig") as lines:
                for number, line in enumerate(lines, 1):
                    if number == 1 and line.startswith(LFS_POINTER):
                        raise HwbenchError(
                            f"{file}: a Git LFS pointer, not data; run `git lfs pull`"
                        )
                    yield number, line
    except UnicodeDecodeError as error:
        # The decoder reads ahead of the last line that it gave us.
        number += 1 + error.object.count(b"\n", 0, error.start)
        raise _not_text(file, number, f"byte {error.object[error.start]:#04x}") from error
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise HwbenchError(f"{file}: {getattr(error, 'strerror', None) or error}") from error


def _not_text(file: Path, line: int, sign: str) -> HwbenchError:
    return HwbenchError(
        f"{file}, line {line}: not UTF-8 text ({sign}); "
        "save it as UTF-8, or move it out of the folder if it isn't data"
    )


@cache
def _image_suffixes() -> tuple[str, ...]:
    from PIL import Image

    formats = Image.registered_extensions()
    return tuple(suffix for suffix, name in formats.items() if name in IMAGE_FORMATS)
