"""CSV as spreadsheets save it: any usual delimiter, blank rows, and a title above the header."""

from __future__ import annotations

import contextlib
import csv
import itertools
import logging
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from forkgym.data.columns import folded
from forkgym.data.files import File, Row

log = logging.getLogger("forkgym")

DELIMITERS = ",;\t|"
SAMPLE_ROWS = 50
DECIMAL_COMMA = re.compile(r"-?[0-9]+,[0-9]+")
KEPT_AS_TEXT = (
    "%s, line %d: %r and its like are kept as text. If the comma is a decimal mark, save the file "
    "with points, which graders expect."
)
LINE = re.compile(r".*\n|.+")


@dataclass(frozen=True)
class _Header:
    delimiter: str
    line: int
    names: list[str]
    fit: tuple[int, ...]
    """How well the start of the file reads with this delimiter."""

    @property
    def spaced(self) -> bool:
        """Whether the file has a space after each delimiter."""
        return len(self.names) > 1 and all(name.startswith(" ") for name in self.names[1:])


def read_csv(file: File, known: Collection[str]) -> Iterator[Row]:
    """`known` holds the folded names that show a row to be the header."""
    text = file.text()
    csv.field_size_limit(sys.maxsize)
    delimiters = "\t" + DELIMITERS if file.suffix == ".tsv" else DELIMITERS  # The first wins ties.
    headers = [found for each in delimiters if (found := _header(text, each, known))]
    if not headers:
        return
    header = max(headers, key=lambda found: found.fit)
    rows = _cells(text, header.delimiter, spaced=header.spaced)
    names: list[str] = []
    watch_commas = header.delimiter == ";"
    try:
        for line, cells in rows:
            if line < header.line:
                log.info("%s, line %d is taken for a title: %.60r", file.name, line, cells[0])
            elif not names:
                names = _names(file, line, cells)
            else:
                yield _row(file, line, names, cells, header.delimiter)
                if watch_commas and (number := next(filter(DECIMAL_COMMA.fullmatch, cells), None)):
                    watch_commas = False
                    log.warning(KEPT_AS_TEXT, file.name, line, number)
    except csv.Error as error:
        raise file.error(
            f"line {error.args[1]}",
            f"A quote in the row that begins here is misplaced or never closed ({error.args[0]}). "
            'Put the whole cell in quotes, and write each quote in it as "".',
        ) from None


def _cells(
    text: str, delimiter: str, *, spaced: bool = False, strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with its first line."""
    lines = (match[0] for match in LINE.finditer(text))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=strict)
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(str(error), line) from None


def _header(text: str, delimiter: str, known: Collection[str]) -> _Header | None:
    """The first row that is no title. A title is narrower, or lacks the names that we know."""
    sample: list[tuple[int, list[str]]] = []
    with contextlib.suppress(csv.Error):
        sample += itertools.islice(_cells(text, delimiter, strict=False), SAMPLE_ROWS)
    if not sample:
        return None
    filled = [sum(1 for cell in cells if cell.strip()) for _, cells in sample]
    named = [len({folded(cell.strip(' "')) for cell in cells} & {*known}) for _, cells in sample]
    plausible = (
        index
        for index, count in enumerate(named)
        if count >= 2 or (count and all(width < filled[index] for width in filled[:index]))
    )
    index = next(plausible, None)
    if index is None or filled[index] == 1:
        # A lone cell is the header of one column, unless most rows have several: then a title.
        wide = [index for index, (_, cells) in enumerate(sample) if any(map(str.strip, cells[1:]))]
        if 2 * len(wide) > len(sample) and (index is None or max(named[wide[0] :])):
            index = wide[0]
    index = index or 0
    line, names = sample[index]
    even = all(len(cells) == len(names) for _, cells in sample[index:])
    return _Header(delimiter, line, names, (named[index], filled[index] > 1, even, filled[index]))


def _names(file: File, line: int, cells: list[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    ((name, count),) = Counter(filter(None, names)).most_common(1)
    if count > 1:
        raise file.error(f"line {line}", f"Two columns are called {name!r}. Rename one.")
    return names


def _row(file: File, line: int, names: list[str], cells: list[str], delimiter: str) -> Row:
    place = f"line {line}"
    if len(cells) != len(names) and (any(names[len(cells) :]) or any(cells[len(names) :])):
        raise file.error(
            place,
            f"The header has {len(names)} cells, and this row {len(cells)}. Give it one for each "
            f"column, and put a cell that holds {delimiter!r} or a line break in quotes.",
        )
    if all(cell.lstrip("\ufeff").strip() == name for name, cell in zip(names, cells, strict=False)):
        raise file.error(place, "This row repeats the header. Remove it.")
    values = dict(zip(names, cells, strict=False))
    if "" in values:
        # Before the named columns it is a table's index. After them, a cell has spilled over.
        first = next(index for index, name in enumerate(names) if name)
        for name, cell in zip(names[first:], cells[first:], strict=False):
            if cell.strip() and not name:
                raise file.error(place, f"The column of {cell!r:.40} has no name. Give it one.")
        del values[""]
    return Row(place, values)
