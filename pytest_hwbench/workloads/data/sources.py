"""Finding a data set's training split, on the Hub or in a folder, and opening it."""

import glob
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.workloads.data.cache import cache_folder, stamp

NOT_DATA = re.compile(r"\.|(readme|licen[cs]e)(?![a-z])|(thumbs\.db|desktop\.ini)$", re.IGNORECASE)
TRAIN_SPLIT = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class DataSet:
    name: str
    hub_id: str
    columns: tuple[str, ...]
    config: str | None = None
    revision: str | None = None
    archive_folders: tuple[str, ...] = ()
    """The folders, one inside the other, that its original download unpacks into."""


WIKITEXT_103 = DataSet(
    name="wikitext-103",
    hub_id="Salesforce/wikitext",
    config="wikitext-103-raw-v1",
    columns=("text",),
    archive_folders=("wikitext-103-raw",),
)
CONLL_2003 = DataSet(
    name="conll2003",
    hub_id="eriktks/conll2003",
    revision="refs/convert/parquet",
    columns=("tokens", "ner_tags"),
)
FOOD_101 = DataSet(
    name="food101",
    hub_id="ethz/food101",
    columns=("image", "label"),
    archive_folders=("food-101", "images"),
)
CIFAR_10 = DataSet(
    name="cifar10", hub_id="uoft-cs/cifar10", config="plain_text", columns=("img", "label")
)


@dataclass(frozen=True)
class Table:
    """A `datasets.Dataset`, and what to call it in a message."""

    name: str
    rows: Any


@dataclass(frozen=True)
class Source:
    """A training split: on the Hub when `folder` is None."""

    data_set: DataSet
    folder: Path | None = None
    files: tuple[Path, ...] = ()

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
        return self.data_set if self.folder is None else [stamp(file) for file in self.files]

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
                wanted.hub_id, wanted.config, split="train", revision=wanted.revision
            )
        except Exception as error:  # the Hub client, its HTTP library and Arrow share no base
            raise HwbenchError(
                f"can't load {wanted.hub_id} from the Hub: {error}\n"
                "Without a network, use --hw-data DIR or --hw-data synthetic."
            ) from error
        return Table(wanted.hub_id, rows)


def locate(data: str, data_set: DataSet) -> Source:
    """Resolve `Case.data`, which is `hub` or a folder."""
    if data == "hub":
        return Source(data_set)
    folder = Path(data)
    if not folder.is_dir():
        raise HwbenchError(f"{folder}: not a folder")
    for name in (data_set.name, data_set.config, *data_set.archive_folders, "data", "train"):
        if name and (folder / name).is_dir():
            folder /= name
    files = [path for path in entries(folder) if path.is_file()]
    files = [file for file in files if _is_parquet(file)] or files
    files = [file for file in files if TRAIN_SPLIT.search(file.name)] or files
    return Source(data_set, folder, tuple(files))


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
