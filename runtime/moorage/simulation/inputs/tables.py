"""Tables as spreadsheets and scripts save them, and the values in their cells."""

import csv
import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from decimal import Decimal
from typing import TypeVar

from moorage.simulation.clock import SECOND
from moorage_protocol.errors import InvalidValue
from moorage_protocol.format.durations import Unclear, seconds_in
from moorage_protocol.format.times import date_micros

T = TypeVar("T")
_DELIMITERS = ",;\t|"
_PREAMBLE = 20
"""How many lines of titles and comments may come before the header."""
_NUMBER = re.compile(r"\d+\.?\d*|\.\d+", re.ASCII)
_SIGNED_OR_SCIENTIFIC = re.compile(r"\+\d*\.?\d+|\+?(\d+[.,]?\d*|\.\d+)[eE][+-]?\d{1,2}", re.ASCII)
_DATE = re.compile(r"\d+[-/.]\d+[-/.]\d+|\d{8}T|\d{4}-\d\d?$|.*[a-zA-Z]{3}.*[ -]\d{4}\b")
"""It has a date's marks, or a month's name and then a year."""
_DASHES = re.compile(r"-+( -+)+\s*")
_TOTALS = ("total", "totals", "grandtotal", "sum")
_SPREADSHEET_DAYS = range(36_526 * SECOND, 54_789 * SECOND)
"""The numbers that a spreadsheet keeps for the dates from 2000 to 2050, if read as seconds."""
_ABSENT = frozenset(("unknown", "none", "nan", "nat", "null", "n/a", "na"))
_MARKED = re.compile(r"(\d*)([.,])(\d+)\s*[a-zA-Z]*")


@functools.lru_cache(maxsize=1024)
def column(title: str) -> str:
    """So that ContextTokens, context_tokens and "Context tokens" are the same."""
    return re.sub(r"[\s_-]", "", title).lower()


def require(found: Collection[str], names: Sequence[str], what: str) -> None:
    for name in names:
        if column(name) not in found:
            raise InvalidValue(f"{what} has no {name}")


def present(cell: str | None) -> str:
    """Empty where a program has written a word for that, such as Unknown or nan."""
    return "" if cell is None or cell.lower() in _ABSENT else cell


def _lines(text: str) -> Iterator[str]:
    """Without a second copy of the text, which may be large."""
    return (found[0] for found in re.finditer(r".*\n|.+", text))


def first_line(text: str) -> str:
    return next((line for line in _lines(text) if line.strip()), "")[:10_000]


class Sheet:
    """The header is the early line that has the most `known` columns, and not only one cell.

    Its columns are separated by a delimiter, or have the widths of a line of dashes below it.
    A file without a header has the columns that are `given`.
    """

    def __init__(self, text: str, known: Collection[str], given: Sequence[str] = ()) -> None:
        self._text = text
        self.columns = [column(name) for name in given]
        self.line, self._delimiter, self._mark = 0, ",", ""
        self._widths: list[slice] = []
        self._has_quotes = False
        self._has_dates: bool | None = None
        self.notes: list[str] = []
        lines = ((n, line[:10_000]) for n, line in enumerate(_lines(text), 1) if line.strip())
        head = [] if given else [*itertools.islice(lines, _PREAMBLE), (0, "")]
        if given:
            self._delimiter = max(_DELIMITERS, key=first_line(text).count)
        most = 0
        for (number, line), (_, below) in itertools.pairwise(head):
            dashes = re.finditer("-+", below) if _DASHES.fullmatch(below) else ()
            widths = [slice(*found.span()) for found in dashes]
            for delimiter in _DELIMITERS:
                reader = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
                cells = [line[width] for width in widths] or next(reader)
                columns = [column(cell) for cell in cells]
                if len(cells) > 1 and (count := len({*columns}.intersection(known))) > most:
                    most, self.columns, self._widths = count, columns, widths
                    self.line, self._delimiter, self._has_quotes = number, delimiter, '"' in line

    def _split(self, lines: Iterator[str], is_quoted: bool) -> Iterator[list[str]]:
        if self._widths:
            # Programs in C pad to a number of bytes.
            encoded = (b"" if _DASHES.fullmatch(line) else line.encode() for line in lines)
            return ([line[w].decode(errors="replace") for w in self._widths] for line in encoded)
        if not is_quoted:
            return (line.split(self._delimiter) for line in lines)
        return csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True)

    def rows(
        self, mend: Callable[[list[str]], list[str]] | None = None
    ) -> Iterator[dict[str, str]]:
        """Each without its empty cells. Meanwhile `line` is where the row starts.

        `mend` is for a program that writes | between cells and never quotes them. It is given each
        row that has more or fewer cells than the header.
        """
        for name in self.columns:
            if name and self.columns.count(name) > 1:
                raise InvalidValue(f"there are two columns named {name}")
        mend = mend if self._delimiter == "|" and not self._has_quotes else None
        lines = itertools.islice(_lines(self._text), self.line, None)
        last = "", 0
        try:
            self.line += 1
            for row in self._split(lines, mend is None):
                cells = [cell.strip() for cell in row]
                if "\n" in "".join(cells):
                    raise InvalidValue("a quote opens here, and does not close on this line")
                if self._is_data(cells):
                    if mend and len(cells) != len(self.columns):
                        cells = [cell.strip() for cell in mend(row)]
                    if any(cells[len(self.columns) :]):
                        raise InvalidValue(
                            f"it has {len(cells)} cells, and the header {len(self.columns)}. Put "
                            f"quotes around a cell that contains {self._delimiter!r}."
                        )
                    if cells:
                        last = cells[0], self.line
                        yield {k: v for k, v in zip(self.columns, cells, strict=False) if v}
                self.line += 1
        except csv.Error as error:
            raise InvalidValue(str(error)) from None
        if column(last[0]) in _TOTALS:
            self.line = last[1]
            raise InvalidValue("this looks like a row of totals. Remove it, or rename it.")

    def _is_data(self, cells: list[str]) -> bool:
        """Not if it is blank, a comment, or the header again, as in files that were joined."""
        if not any(cells) or (cells[0].startswith("#") and not any(cells[1:])):
            return False
        return column(cells[0]) != self.columns[0] or list(map(column, cells)) != self.columns

    def timed(
        self, required: Sequence[str], read: Callable[[dict[str, str]], T]
    ) -> Iterator[tuple[int, T]]:
        """Each row with its time since the earliest, which is in the first required column."""
        require(self.columns, required, "the header")
        rows = []
        for cells in self.rows():
            require(cells, required, "this row")
            rows.append((self._time(cells[column(required[0])], required[0]), read(cells)))
        start = min((time for time, _ in rows), default=0)
        if rows and all(time in _SPREADSHEET_DAYS for time, _ in rows):
            self.notes.append(
                f"{required[0]} is read as seconds. If it has a spreadsheet's numbers for days, "
                "save it as dates."
            )
        return ((time - start, row) for time, row in rows)

    def _time(self, cell: str, name: str) -> int:
        is_date, time = self._moment(cell, name)
        if self._has_dates not in (None, is_date):
            raise InvalidValue(f"{name} has dates in some rows, and seconds in others")
        self._has_dates = is_date
        return time

    def time(self, cells: dict[str, str], name: str) -> int | None:
        """The microseconds in that column, if the row has any."""
        return self._time(cell, name) if (cell := present(cells.get(column(name)))) else None

    def date(self, cells: dict[str, str], name: str) -> int | None:
        """The same for a column of dates, in which a number can only be seconds since 1970."""
        if (time := self.time(cells, name)) and time in _SPREADSHEET_DAYS:
            raise InvalidValue(
                f"{name}: {cells[column(name)]!r} looks like a spreadsheet's number for a day. "
                "Save it as a date, as in 2024-01-31 18:15:46."
            )
        return time

    def amount(self, cells: dict[str, str], name: str) -> float:
        """The number in that column, or else 0."""
        text = self.decimal(cell := present(cells.get(column(name))) or "0", name)
        if not _NUMBER.fullmatch(text) or float(text) >= 1 << 31:
            raise InvalidValue(f"{name}: {cell!r} is not a number of 0 or more, in digits only")
        return float(text)

    def decimal(self, cell: str, name: str) -> str:
        """In digits and a point. 1,234 is read only where it cannot be thousands."""
        if _SIGNED_OR_SCIENTIFIC.fullmatch(cell):
            return f"{Decimal(cell.replace(',', '.')):f}"
        if not (found := _MARKED.fullmatch(cell)):
            return cell
        whole, mark, fraction = found.groups()
        grouped = len(fraction) == 3 and re.fullmatch(r"[1-9]\d{0,2}", whole)
        usual = "," if self._delimiter == ";" else "."
        if grouped and mark != self._decimal_mark(usual):
            raise InvalidValue(
                f"{name}: {cell!r} may have a decimal mark or a thousands separator. Write it as "
                f"{whole}{fraction} or {whole}{mark}{fraction}0."
            )
        return cell.replace(",", ".")

    def _decimal_mark(self, usual: str) -> str:
        """The one that the file's unambiguous numbers have, if they agree."""
        if not self._mark:
            cells = re.findall(rf'"[^"\n]*"|[^\n{re.escape(self._delimiter)}]+', self._text)
            numbers = filter(None, (_MARKED.fullmatch(cell.strip('" ')) for cell in cells))
            marks = {n[2] for n in numbers if len(n[3]) != 3 or n[1] in ("", "0") or len(n[1]) > 3}
            self._mark = marks.pop() if len(marks) == 1 else usual
        return self._mark

    def micros(self, cell: str, name: str) -> int:
        """Of a duration, which here may be 0."""
        text = self.decimal(cell, name)
        try:
            seconds = seconds_in(text)
        except ValueError as error:
            raise _refusal(name, cell, error, "a duration, such as 90, 1h30m or 01:30:00") from None
        if seconds > 10**10:
            raise InvalidValue(f"{name}: {cell!r} is too large for a number of seconds")
        return round(seconds * SECOND)

    def _moment(self, cell: str, name: str) -> tuple[bool, int]:
        """Whether it is a date, and its microseconds. A date without a zone is in UTC."""
        if not _DATE.match(cell):
            return False, self.micros(cell, name)
        try:
            return True, date_micros(cell)
        except ValueError as error:
            raise _refusal(name, cell, error, "a time, such as 2024-01-31 18:15:46.68") from None


def _refusal(name: str, cell: str, error: ValueError, expected: str) -> InvalidValue:
    why = error if isinstance(error, Unclear) else f"is not {expected}"
    return InvalidValue(f"{name}: {cell!r} {why}.")


def whole_number(cell: object, name: str, least: int = 0) -> int:
    """Also as a float column has it, 3.0 or 3.0E+03; but not 3.000, which may be thousands."""
    text = str(cell).strip().replace(",", ".")
    if re.fullmatch(r"[+-]?\d{1,10}(\.00?|(\.\d{1,20})?[eE]\+?\d{1,2})?", text):
        number = Decimal(text)
        if least <= number < 1 << 31 and number == int(number):
            return int(number)
    bound = f" of {least} or more" if least >= 0 else ""
    raise InvalidValue(f"{name}: {cell!r} is not a whole number{bound}, in digits only")
