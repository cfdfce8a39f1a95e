"""Tables of rows, which the `datasets` library reads from the Hub or from a file."""

import glob
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_hwbench.cache import cache_folder
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.workloads.data.data_sets import DataSet, Split
from pytest_hwbench.workloads.data.files import numbered_lines, unpacked

ROWS_AT_A_TIME = 2000
FORMATS = {
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".csv": "csv",
    ".tsv": "csv",
}


@dataclass(frozen=True)
class Table:
    """A `datasets.Dataset`, and what to call it in a message."""

    name: str
    rows: Any

    def with_columns(self, wanted: tuple[str, ...]) -> "Table":
        """Return the table with these columns, whatever the case and spacing of its header."""
        names = self.rows.column_names
        plain = {name.strip().lower(): name for name in names}
        for column in wanted:
            if column not in plain:
                found = ", ".join(names)
                raise HwbenchError(f"{self.name}: no column {column!r}; it has {found:.200}")
        renamed = {plain[column]: column for column in wanted if column not in names}
        return Table(self.name, self.rows.rename_columns(renamed)) if renamed else self

    def numbered(self, column: str) -> Iterator[tuple[int, Any]]:
        chunks = self.rows.select_columns(column).iter(ROWS_AT_A_TIME)
        return enumerate((cell for chunk in chunks for cell in chunk[column]), 1)


def table_format(file: Path, data_set: DataSet) -> str | None:
    """Return None for a file that is not a table of this data set."""
    found = FORMATS.get(Path(unpacked(file.name)).suffix.lower())
    return found if found in data_set.table_formats else None


def hub_table(data_set: DataSet, split: Split) -> Table:
    from datasets import load_dataset

    try:
        # In our own cache, since Hugging Face's would be filled again by every launch.
        rows = load_dataset(
            data_set.hub_id,
            data_set.config,
            split=split,
            revision=data_set.revision,
            cache_dir=str(cache_folder() / "arrow"),
        )
    except Exception as error:  # the Hub client, its HTTP library and Arrow share no base
        raise HwbenchError(
            f"can't load {data_set.hub_id} from the Hub: {error}\n"
            "Without a network, use --hw-data DIR or --hw-data synthetic."
        ) from error
    return Table(data_set.hub_id, rows)


def file_table(file: Path, data_set: DataSet) -> Table:
    from datasets import Dataset

    if not file.stat().st_size:
        raise HwbenchError(f"{file}: the file is empty")
    kind = table_format(file, data_set)
    pattern, cache = glob.escape(str(file)), str(cache_folder() / "arrow")
    try:
        if kind == "arrow":
            rows = Dataset.from_file(str(file))
        elif kind == "parquet":
            rows = Dataset.from_parquet(pattern, cache_dir=cache)
        elif kind == "json":
            rows = Dataset.from_json(pattern, cache_dir=cache, encoding="utf-8-sig")
        else:
            _, header = next(numbered_lines(file), (0, ""))
            separator = max("\t,;" if ".tsv" in file.name.lower() else ",;\t", key=header.count)
            rows = Dataset.from_csv(pattern, cache_dir=cache, sep=separator, na_filter=False)
    except HwbenchError:
        raise
    except Exception as error:  # datasets, pandas and Arrow share no base
        cause = error.__cause__ or error
        raise HwbenchError(f"{file}: can't be read as {kind}: {cause}") from error
    if kind == "csv" and "__index_level_0__" in rows.column_names:  # pandas took fields as an index
        raise HwbenchError(f"{file}: its rows have more fields than its header; quote the text")
    return Table(str(file), rows)
