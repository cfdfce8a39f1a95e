"""Reading sentences whose words carry CoNLL-2003's entity tags."""

from collections.abc import Iterator
from pathlib import Path

from pytest_hwbench.errors import HwbenchError, unknown
from pytest_hwbench.workloads.data.sources import Source, Table, numbered_lines

TAGS = ("O", "B-PER", "I-PER", "B-ORG", "I-ORG", "B-LOC", "I-LOC", "B-MISC", "I-MISC")

Sentence = list[tuple[str, str]]
"""Each word with its tag."""


def read_sentences(source: Source) -> list[Sentence]:
    """The sentences that have any words, tagged in the BIO scheme."""
    if source.is_tabular:
        parts = [_table_sentences(table, source.data_set.columns) for table in source.tables()]
    else:
        parts = [_file_sentences(file) for file in source.text_files()]
    return [_as_bio(sentence) for part in parts for sentence in part if sentence]


def _file_sentences(file: Path) -> Iterator[Sentence]:
    """A word a line, first the word and last its tag; a blank line ends the sentence."""
    sentence: Sentence = []
    width = 0
    for number, line in numbered_lines(file):
        fields = line.split()
        if not fields or fields[0] == "-DOCSTART-":
            yield sentence
            sentence = []
            continue
        where = f"{file}, line {number}"
        width = width or len(fields)
        if len(fields) == 1:
            raise HwbenchError(
                f"{where}: missing column: expected a word and a tag, with spaces or tabs "
                f"between them, in {line.strip()!r:.60}"
            )
        if len(fields) != width:
            raise HwbenchError(
                f"{where}: {len(fields)} columns where earlier lines have {width}, "
                f"in {line.strip()!r:.60}"
            )
        sentence.append((fields[0], _checked(fields[-1], where)))
    yield sentence


def _table_sentences(table: Table, columns: tuple[str, ...]) -> Iterator[Sentence]:
    """Tags are names, or numbers in the table's own order of names or else in that of `TAGS`."""
    word_column, tag_column = columns
    feature = getattr(table.rows.features[tag_column], "feature", None)
    names = dict(enumerate(getattr(feature, "names", TAGS)))
    for number, row in enumerate(table.rows.select_columns(list(columns)), 1):
        where = f"{table.name}, row {number}"
        words, tags = row[word_column], row[tag_column]
        if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
            raise HwbenchError(f"{where}: {word_column} is {words!r:.60}, not a list of words")
        if not isinstance(tags, list) or len(tags) != len(words):
            raise HwbenchError(
                f"{where}: {tag_column} is {tags!r:.60}, not a tag for each of {len(words)} words"
            )
        checked = (_checked(str(names.get(tag, tag)), where) for tag in tags)
        yield list(zip(words, checked, strict=True))


def _checked(tag: str, where: str) -> str:
    if tag not in TAGS:
        raise HwbenchError(f"{where}: {unknown('tag', tag, TAGS)}")
    return tag


def _as_bio(sentence: Sentence) -> Sentence:
    """The original files open an entity with `I-`, and use `B-` only to part two neighbours."""
    converted = []
    previous = "O"
    for word, tag in sentence:
        opens = tag.startswith("I-") and tag[2:] != previous[2:]
        converted.append((word, f"B-{tag[2:]}" if opens else tag))
        previous = tag
    return converted
