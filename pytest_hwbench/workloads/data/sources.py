"""Finding a data set's splits, on the Hub or in a folder, and opening them."""

import glob
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pytest_hwbench.cache import cache_folder
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.workloads.data.cache import stamp
from pytest_hwbench.workloads.data.data_sets import DATA_SETS, DataSet, Split

ROWS_AT_A_TIME = 2000
NOT_DATA = re.compile(r"\.|(readme|licen[cs]e)(?![a-z])|(thumbs\.db|desktop\.ini)$", re.IGNORECASE)
TRAIN_SPLIT = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)
HELD_OUT_SPLITS = [  # in order of preference; CoNLL-2003 calls its two testa and testb
    re.compile(rf"(?<![a-z])({words})(?![a-z])", re.IGNORECASE)
    for words in ("val|valid|validation|dev|testa", "test|testb")
]


@dataclass(frozen=True)
class Table:
    """A `datasets.Dataset`, and what to call it in a message."""

    name: str
    rows: Any

    def numbered(self, column: str) -> Iterator[tuple[int, Any]]:
        chunks = self.rows.select_columns(column).iter(ROWS_AT_A_TIME)
        return enumerate((cell for chunk in chunks for cell in chunk[column]), 1)


@dataclass(frozen=True)
class Source:
    """A split: on the Hub when `folder` is None."""

    data_set: DataSet
    folder: Path | None = None
    files: tuple[Path, ...] = ()
    split: Split = "train"
    training_folder: Path | None = None
    """For a validation split in a folder of its own."""

    def __str__(self) -> str:
        if len(self.files) == 1:
            return str(self.files[0])
        return str(self.folder or self.data_set.hub_id)

    @property
    def is_tabular(self) -> bool:
        return self.folder is None or any(map(_is_parquet, self.files))

    @property
    def identity(self) -> object:
        """A value that changes when the data does."""
        if self.folder is None:
            return self.data_set, self.split
        return [stamp(file) for file in self.files]

    def text_files(self) -> tuple[Path, ...]:
        if not self.files:
            raise HwbenchError(
                f"{self}: no data files, and no subfolder {self.data_set.name} with any"
            )
        return self.files

    def tables(self) -> list[Table]:
        tables = list(map(_parquet_table, self.files)) if self.folder else [self._hub_table()]
        for table in tables:
            for column in self.data_set.columns:
                if column not in table.rows.column_names:
                    found = ", ".join(table.rows.column_names)
                    raise HwbenchError(f"{table.name}: no column {column!r}; it has {found}")
        return tables

    def _hub_table(self) -> Table:
        from datasets import load_dataset

        wanted = self.data_set
        try:
            rows = load_dataset(
                wanted.hub_id, wanted.config, split=self.split, revision=wanted.revision
            )
        except Exception as error:  # the Hub client, its HTTP library and Arrow share no base
            raise HwbenchError(
                f"can't load {wanted.hub_id} from the Hub: {error}\n"
                "Without a network, use --hw-data DIR or --hw-data synthetic."
            ) from error
        return Table(wanted.hub_id, rows)


def locate(data: str, data_set: DataSet) -> Source:
    """The training split in `Case.data`, which is `hub` or a folder."""
    if data == "hub":
        return Source(data_set)
    folder = _home(Path(data), data_set)
    if (folder / "train").is_dir():
        folder /= "train"
    files = _files(folder, data_set)
    return Source(data_set, folder, _named(TRAIN_SPLIT, files) or files)


def locate_both(data: str, data_set: DataSet) -> tuple[Source, Source | None]:
    """The training split, and a validation split that shares no file with it if there is one."""
    training = locate(data, data_set)
    if training.folder is None:
        return training, replace(training, split="validation")
    home = _home(Path(data), data_set)
    for pattern in HELD_OUT_SPLITS:
        for folder in entries(home):
            if pattern.fullmatch(folder.name) and folder.is_dir():
                files = _files(folder, data_set)
                return training, Source(data_set, folder, files, "validation", training.folder)
        files = _named(pattern, _files(home, data_set))
        rest = tuple(file for file in training.files if file not in files)
        if files and (rest or training.folder != home):
            return replace(training, files=rest), Source(data_set, home, files, "validation")
    return training, None


def _home(top: Path, data_set: DataSet) -> Path:
    """The folder that holds the data set's splits."""
    if not top.is_dir():
        raise HwbenchError(f"{top}: not a folder")
    folder = top
    for name in filter(None, (data_set.name, data_set.config, *data_set.archive_folders, "data")):
        found = sorted(path for path in folder.glob(name) if path.is_dir())
        if len(found) > 1:
            names = " and ".join(path.name for path in found)
            raise HwbenchError(f"{folder}: {names} could each be {data_set.name}; give one of them")
        folder = found[0] if found else folder
    # Whatever lies beside the other data sets' folders is not this one.
    others = [other.name for other in DATA_SETS if (top / other.name).is_dir()]
    if folder == top and others:
        raise HwbenchError(
            f"{top}: no subfolder {data_set.name}; it has {', '.join(others)} for other workloads"
        )
    return folder


def _files(folder: Path, data_set: DataSet) -> tuple[Path, ...]:
    files = tuple(path for path in entries(folder) if path.is_file())
    tables = tuple(filter(_is_parquet, files))
    return tables if tables or data_set.in_class_folders else files


def _named(pattern: re.Pattern[str], files: tuple[Path, ...]) -> tuple[Path, ...]:
    return tuple(file for file in files if pattern.search(file.name))


def entries(folder: Path) -> list[Path]:
    """What a folder holds, in order, without hidden files, READMEs and licences."""
    try:
        names = sorted(os.listdir(folder))  # noqa: PTH208 - sorting paths is several times slower
    except OSError as error:
        raise HwbenchError(f"{folder}: {error.strerror}") from error
    return [folder / name for name in names if not NOT_DATA.match(name)]


def numbered_lines(file: Path) -> Iterator[tuple[int, str]]:
    number = 0
    try:
        with file.open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                yield number, line
    except UnicodeDecodeError as error:
        # The decoder reads ahead of the last line that it gave us.
        number += 1 + error.object.count(b"\n", 0, error.start)
        raise HwbenchError(
            f"{file}, line {number}: not UTF-8 text (byte {error.object[error.start]:#04x}); "
            "save it as UTF-8, or move it out of the folder if it isn't data"
        ) from error
    except OSError as error:
        raise HwbenchError(f"{file}: {error.strerror}") from error


def _is_parquet(file: Path) -> bool:
    return file.suffix.lower() == ".parquet"


def _parquet_table(file: Path) -> Table:
    from datasets import Dataset

    try:
        rows = Dataset.from_parquet(glob.escape(str(file)), cache_dir=str(cache_folder() / "arrow"))
    except Exception as error:  # datasets and Arrow share no base
        raise HwbenchError(
            f"{file}: can't be read as parquet: {error.__cause__ or error}"
        ) from error
    return Table(str(file), rows)
