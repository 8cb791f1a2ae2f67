"""What the text in a table's cell means: a name, a number, or nothing."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Literal

from pipit_model.inputs.errors import InputError

MAX_CELL_CHARACTERS = 131_072  # as the csv module has it
# Normalising takes quadratic time on a run of accents, and no name or category is this long.
_LONGEST_NORMALISED = 1000
# A formula that has no stored value is read as this, followed by the cell's name. No real cell
# can be mistaken for one, since neither a workbook nor a CSV file can hold a NUL.
UNCOMPUTED = "\0="

_MISSING = frozenset(
    ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n", "?", ".", "-", "--")
) | {"\N{EN DASH}", "\N{EM DASH}"}
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u2060\ufeff"))
# A true minus, and the full-width digits and marks of East Asian keyboards.
_AS_ASCII = {0x2212: "-"} | {code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF1A)}
_PLAIN = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?|[+-]?inf(inity)?", re.IGNORECASE)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([ ',.\u2019])\d{3}(?:\1\d{3})*(?:(?!\1)([.,])\d+)?")
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_CURRENCY = r"[A-Z]{0,2}[$£¥\u20a0-\u20bf]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|kr\.?|zł|Kč"
_NUMERAL = r"[+-]?[\d.,][\d.,' \u2019]{0,40}?"
_SYMBOL = re.compile(rf"{_CURRENCY}|%")
_WORD = r"[^\W\d_]{1,12}[23]?"
_SIGN = r"° ?[CFK]?|[℃℉\u3380-\u33df]"  # degrees, and CJK's units of one character
_MEASURE = rf"(?![eE]\d)(?:{_SIGN}|{_WORD}(?:/{_WORD}){{0,2}})"  # mm, °C, m2, km/h, years
_AMOUNT = re.compile(
    rf"([+-]?)(?:({_CURRENCY}) ?({_NUMERAL})|({_NUMERAL}) ?({_CURRENCY}|%|{_MEASURE}))"
)


def tidy(text: str) -> str:
    """The text without differences that nobody can see."""
    if not text.isascii():
        text = _normalised("NFC", text).translate(_INVISIBLE)
    return " ".join(text.split())


def name_key(name: str) -> str:
    """Equal for the spellings of one column's name, such as `Body Mass` and `body_mass`."""
    return value_key(tidy(name.replace("_", " ")))


def value_key(text: str) -> str:
    """Equal for the spellings of one category, such as `Male`, `male.` and full-width letters."""
    return _normalised("NFKC", text).casefold().removesuffix(".")


def is_missing(text: str) -> bool:
    return tidy(text).casefold() in _MISSING


def computed(texts: list[str]) -> list[str]:
    """Refuses a formula without a value. Only the cells that are used have to pass."""
    for text in texts:
        if text.startswith(UNCOMPUTED):
            raise InputError(
                f"cell {text.removeprefix(UNCOMPUTED):.12} holds a formula whose value is not "
                "stored in the file: open the workbook in a spreadsheet, recalculate it and save it"
            )
    return texts


def is_ambiguous(text: str) -> bool:
    """Whether this is like 1,234, which is a thousand times larger in some countries."""
    return bool(_AMBIGUOUS.search(text) and _AMBIGUOUS.fullmatch(_numeral(split_unit(text)[0])))


def parse_number(text: str, decimal: str = ".") -> float | None:
    """The number that the text spells, if any. `decimal` matters only where it is ambiguous."""
    text = _numeral(text)
    if _AMBIGUOUS.fullmatch(text):
        return float(text.replace(",", ".") if decimal in text else re.sub("[.,]", "", text))
    if grouped := _GROUPED.fullmatch(text):
        text = text.replace(grouped[1], "")
    text = text.replace(",", ".")
    return float(text) if _PLAIN.fullmatch(text) else None


def split_unit(text: str) -> tuple[str, str]:
    """The numeral of a price, a percentage or a measurement, and its unit. Else there is none."""
    numeral = _numeral(text)
    if numeral.startswith("(") and numeral.endswith(")"):  # an accountant's minus
        numeral = f"-{numeral[1:-1]}"
    if not (amount := _AMOUNT.fullmatch(numeral)):
        return text, ""
    numeral, unit = amount[1] + (amount[3] or amount[4]), amount[2] or amount[5]
    if amount[2] in ("$", "£", "¥") and _AMBIGUOUS.fullmatch(numeral):
        numeral = numeral.replace(",", "")
    return numeral, unit


def parse_amount(text: str) -> float | None:
    """The number in a cell, whatever its unit."""
    return parse_number(split_unit(text)[0])


def is_measure(unit: str) -> bool:
    """Whether it is a unit like mm. Such a text may also be a category, as 2nd and 4B are."""
    return bool(unit) and not _SYMBOL.fullmatch(unit)


def unit_key(unit: str) -> str:
    """Equal for `Years` and `year`, but not for `mW` and `MW`, or for `ms` and `m`."""
    unit = _normalised("NFKC", unit).replace(" ", "")
    return unit.casefold().removesuffix("s") if len(unit) > 2 else unit


def names_unit(name: str, unit: str) -> bool:
    """Whether a column's name ends in this unit, as `length_mm` and `Length (mm)` do."""
    return unit_key(re.split(r"[ _.(\[]", name.rstrip(")] "))[-1]) == unit_key(unit)


def settle(text: str, decimal: str) -> str:
    """A number or an amount that `is_ambiguous`, written so that it is not."""
    numeral, unit = split_unit(text)
    return f"{parse_number(numeral, decimal):.4f}{unit}"


def decimal_marks(texts: Iterable[str]) -> set[str]:
    """The decimal marks that the unambiguous numbers among these texts use."""
    marks = set()
    punctuated = (text for text in set(texts) if "." in text or "," in text)
    for text in {_numeral(split_unit(text)[0]) for text in punctuated}:
        if is_ambiguous(text) or parse_number(text) is None:
            continue
        if grouped := _GROUPED.fullmatch(text):
            marks.add(grouped[2] or {",": ".", ".": ","}.get(grouped[1], ""))
        else:
            marks.update(mark for mark in ".," if mark in text)
    return marks - {""}


def _normalised(form: Literal["NFC", "NFKC"], text: str) -> str:
    return unicodedata.normalize(form, text) if len(text) <= _LONGEST_NORMALISED else text


def _numeral(text: str) -> str:
    return tidy(text) if text.isascii() else tidy(text).translate(_AS_ASCII)
