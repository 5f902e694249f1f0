"""Tables as spreadsheets and scripts save them, and the values in their cells."""

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterator
from decimal import Decimal

from moorage.simulation.clock import SECOND
from moorage_protocol.errors import InvalidValue
from moorage_protocol.format.durations import parse_seconds
from moorage_protocol.format.times import date_micros

_DELIMITERS = ",;\t|"
_PREAMBLE = 20
"""How many lines of titles and comments may come before the header."""
_NUMBER = re.compile(r"\+?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?", re.ASCII)
_MARKED = re.compile(r"(\d*)([.,])(\d+)\s*[a-zA-Z]*")


def column(title: str) -> str:
    """So that ContextTokens, context_tokens and "Context tokens" are the same."""
    return re.sub(r"[\s_-]", "", title).lower()


class Sheet:
    """The header is the first line that has one of the `known` columns, beside another."""

    def __init__(self, text: str, known: Collection[str]) -> None:
        self._text = text
        self.columns: list[str] = []
        self.line, self._delimiter, self._mark = 0, ",", ""
        lines = ((n, line) for n, line in enumerate(io.StringIO(text), 1) if line.strip())
        for number, line in itertools.islice(lines, _PREAMBLE):
            for delimiter in _DELIMITERS:
                reader = csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True)
                cells = next(reader)
                if len(cells) > 1 and any(column(cell) in known for cell in cells):
                    self.columns = [column(cell) for cell in cells]
                    self.line, self._delimiter = number, delimiter
                    return

    def rows(self) -> Iterator[dict[str, str]]:
        """Each without its empty cells. Meanwhile `line` is where the row starts."""
        for name in self.columns:
            if name and self.columns.count(name) > 1:
                raise InvalidValue(f"there are two columns named {name}")
        header = self.line
        lines = itertools.islice(io.StringIO(self._text), header, None)
        reader = csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True)
        try:
            self.line += 1
            for row in reader:
                cells = [cell.strip() for cell in row]
                if any("\n" in cell for cell in cells):
                    raise InvalidValue("a quote opens here, and does not close on this line")
                comment = cells and cells[0].startswith("#") and not any(cells[1:])
                if any(cells) and not comment and list(map(column, cells)) != self.columns:
                    if any(cells[len(self.columns) :]):
                        raise InvalidValue(
                            f"it has {len(cells)} cells, and the header {len(self.columns)}. Put "
                            f"quotes around a cell that contains {self._delimiter!r}."
                        )
                    yield {k: cell for k, cell in zip(self.columns, cells, strict=False) if cell}
                self.line = header + reader.line_num + 1
        except csv.Error as error:
            raise InvalidValue(str(error)) from None

    def decimal(self, cell: str, name: str) -> str:
        """With a point for its decimal mark. 1,234 is read only where it cannot be thousands."""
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
        """From seconds, a number with a unit, or hours:minutes:seconds."""
        text = self.decimal(cell, name)
        if clock := re.fullmatch(r"(\d{1,6}):([0-5]\d):([0-5]\d(?:[.,]\d+)?)", text):
            minutes = int(clock[1]) * 60 + int(clock[2])
            seconds = minutes * 60 + Decimal(clock[3].replace(",", "."))
        elif _NUMBER.fullmatch(text):
            seconds = Decimal(text)
        elif re.fullmatch(r"0+(\.0*)?\s*[a-z]+", text):
            seconds = Decimal(0)
        else:
            seconds = Decimal(parse_seconds(text, name))
        if seconds > 10**10:
            raise InvalidValue(f"{name}: {cell!r} is too large for a number of seconds")
        return round(seconds * SECOND)

    def moment(self, cell: str, name: str) -> tuple[bool, int]:
        """Whether it is a date, and its microseconds. A date without a zone is in UTC."""
        try:
            if not re.match(r"\d+[-/.]\d+[-/.]\d+|\d{8}T", cell):
                return False, self.micros(cell, name)
            return True, date_micros(cell)
        except ValueError:
            raise InvalidValue(
                f"{name}: {cell!r} is not plainly a time. Give seconds, as in 1500 or 1500.25, "
                "or a date with the year first, as in 2024-01-31 18:15:46.68."
            ) from None


def whole_number(cell: object, name: str, least: int = 0) -> int:
    """Also as a float column has it, 3.0 or 3.0E+03; but not 3.000, which may be thousands."""
    text = str(cell).strip().replace(",", ".")
    if re.fullmatch(r"[+-]?\d{1,10}(\.00?|(\.\d{1,20})?[eE]\+?\d{1,2})?", text):
        number = Decimal(text)
        if least <= number < 1 << 31 and number == int(number):
            return int(number)
    bound = f" of {least} or more" if least >= 0 else ""
    raise InvalidValue(f"{name}: {cell!r} is not a whole number{bound}, in digits only")
