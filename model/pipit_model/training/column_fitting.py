"""Decides what a table's column holds, and how it is encoded."""

import re
from collections import Counter
from dataclasses import replace
from statistics import fmean
from typing import Literal, TypeVar

import numpy as np

from pipit_model.classifiers.tables import CategoryColumn, Column, DateColumn, NumberColumn
from pipit_model.inputs import cells, dates
from pipit_model.inputs.errors import Fault, InputError
from pipit_model.inputs.table_files import TablePart
from pipit_model.training.dataset import Examples, Indices, natural_order
from pipit_model.training.gap_words import GapWords

Scaled = TypeVar("Scaled", NumberColumn, DateColumn)
Choice = Literal["categorical", "use"] | None  # the flag that names a column

_MAX_CATEGORIES = 1000
_FAIR_CLASS = 5  # examples
_FEW = 20  # different values; so few could be categories or classes, however rare each is
_MULTIPLIERS = frozenset(("%", "k", "K", "M", "B", "bn"))
# These match a column's name, as words in lower case.
_NAMES_IDS = re.compile(r"(.* )?(id|uuid|guid)|id .*|index|idx|key|row|#|unnamed: \d+")
_NAMES_COUNTERS = re.compile(r"(.* )?(number|num|no|nr|#)\.?|\w+id")
_NAMES_PROSE = re.compile(r"(.* )?(comment|note|remark|description|review|message|text)s?")


def fit_column(
    table: TablePart,
    at: int,
    examples: Examples,
    choice: Choice,
    day_first: bool | None,
    gap_words: GapWords,
) -> Column | str:
    """The column's encoding, or why it is of no use."""
    if not (name := table.file.header[at]):
        return "it has no name"
    texts, training, is_wanted = table.texts(at), examples.training, choice == "use"
    counts = Counter({text: n for text, n in Counter(texts).items() if not cells.is_missing(text)})
    if not any(texts[row] in counts for row in training):
        return "it is empty in the rows to learn from" if counts else "it is empty"
    if choice == "categorical":
        return _fit_categories(name, texts, examples, gap_words)
    words = " ".join(re.sub(r"(?<=[a-z])(?=[A-Z])|[_-]|\.(?=\w)", " ", name).lower().split())
    is_id = bool(_NAMES_IDS.fullmatch(words)) and not is_wanted
    amounts = _amounts(name, counts)
    numbers = {text: cells.parse_number(amount[0]) for text, amount in amounts.items()}
    is_whole = all(number is None or number.is_integer() for number in numbers.values())
    if _holds(counts, numbers) and not (is_id and is_whole):
        found = {number for number in numbers.values() if number is not None}
        unit = _one_unit(table, at, {text: amount[1] for text, amount in amounts.items()}, numbers)
        if is_whole and not (is_wanted or unit) and _counts_rows(words, found, len(texts)):
            return f"it looks like an identifier (--use {name!r} keeps it)"
        return _fit_scale(table, NumberColumn(name, fill=0, unit=unit), training)
    if _holds(counts, {text: dates.parse_date(text) for text in counts}):
        shown = table.file.day_first(at) if day_first is None else day_first
        if shown is None and (doubtful := next(filter(dates.is_ambiguous, counts), None)):
            raise InputError(
                f"{table.place(texts.index(doubtful))}, column {name!r}: {doubtful!r} may begin "
                "with the day or the month, and the other dates do not settle which. Say so with "
                "--dates day-first or --dates month-first"
            )
        return _fit_scale(table, DateColumn(name, fill=0, day_first=shown), training)
    example = f"{len(counts)} different values, like {next(iter(counts))!r:.40}"
    if not is_wanted and _is_prose(words, counts):
        return f"it is free text, with {example} (`pipit train text` learns from such)"
    is_unique = mostly_unique(list(counts.elements())) or (is_id and len(counts) == len(texts))
    if not is_wanted and (is_unique or len(counts) > _MAX_CATEGORIES):
        return f"it looks like an identifier, with {example}"
    return _fit_categories(name, texts, examples, gap_words)


def describe_use(fitted: Column | str) -> str:
    match fitted:
        case NumberColumn(seen=(low, high), unit="%"):
            return f"percentages, {100 * low:g}% to {100 * high:g}%"
        case NumberColumn(seen=(low, high), unit=unit):
            return f"{f'amounts in {unit}' if unit else 'numbers'}, {low:g} to {high:g}"
        case DateColumn(seen=(low, high)):
            return f"dates, {dates.spell(low)} to {dates.spell(high)}"
        case CategoryColumn(known=names):
            some = ", ".join(category[:24] for category in names[:4]) + ", ..." * (len(names) > 4)
            return f"{len(names)} categor{'ies' if names[1:] else 'y'}: {some}"
    return "left out"


def merge_spellings(texts: list[str]) -> list[str]:
    """Male and male become the commoner of the two. In short codes, like Aa and AA, case counts."""
    keys = {text: cells.value_key(text) if len(text) > 2 else text for text in set(texts)}
    usual: dict[str, str] = {}
    for text, _ in Counter(texts).most_common():
        usual.setdefault(keys[text], text)
    return [usual[keys[text]] for text in texts]


def mostly_unique(texts: list[str]) -> bool:
    return len(set(texts)) > max(_FEW, len(texts) / 2)


def is_measurement(labels: list[str]) -> bool:
    """Classes may be numbered too, but are then few, or each has a fair number of examples."""
    counts = Counter(labels)
    numbers = list(map(cells.parse_amount, counts))
    if len(counts) <= _FEW or numbers.count(None) > len(numbers) / 10:
        return False
    return min(counts.values()) < _FAIR_CLASS or any(x and x % 1 for x in numbers)


def _amounts(name: str, counts: Counter[str]) -> dict[str, tuple[str, str]]:
    """Each text's numeral and unit. Letters are a unit only if the column or its name agrees."""
    amounts = {text: cells.split_unit(text) for text in counts}
    measured = {text: unit for text, (_, unit) in amounts.items() if cells.is_measure(unit)}
    units = set(map(cells.unit_key, measured.values()))
    # Many weights in kg and g are measurements too, to be refused for the mix. 1st and 4B are not.
    is_mix = len(units) <= 3 and len(counts) > _FEW and all(" " in text for text in measured)
    if (len(units) == 1 or is_mix) and sum(counts[text] for text in measured) > counts.total() / 2:
        return amounts
    return amounts | {
        text: (text, "") for text, unit in measured.items() if not cells.names_unit(name, unit)
    }


def _holds(counts: Counter[str], values: dict[str, float | None]) -> bool:
    """Whether most cells parse as a type, and the rest look like slips and not like categories."""
    others = [counts[text] for text, value in values.items() if value is None]
    share = sum(others) / counts.total()
    is_codes = len(others) > 4 and share > 0.05  # like a ticket's 113803 and PC 17599
    is_scale = len(counts) <= 12 and max(others, default=0) > 1 and share > 0.02  # 0, 1, 2 and 3+
    return share < 0.5 and not is_codes and not is_scale


def _counts_rows(words: str, numbers: set[float], rows: int) -> bool:
    spread = (max(numbers) - min(numbers) + 1) / len(numbers)  # 1 if they leave no gaps
    if len(numbers) <= _FEW:
        return False
    if _NAMES_COUNTERS.fullmatch(words):
        return len(numbers) == rows or (len(numbers) > rows / 4 and spread < 1.5)
    # So many measurements could not lie this close together without a repeat.
    return len(numbers) == rows and spread < 1 + rows / 50 and spread < 20


def _is_prose(words: str, counts: Counter[str]) -> bool:
    length = fmean(text.count(" ") + 1 for text in counts)
    once = sum(count == 1 for count in counts.values())
    if _NAMES_PROSE.fullmatch(words):
        return length > 1.5
    return length >= 3 and once > max(2, len(counts) / 3)


def _one_unit(
    table: TablePart, at: int, units: dict[str, str], numbers: dict[str, float | None]
) -> str:
    """A bare 5 is a price beside prices, but may be 5% or 500% beside percentages."""
    examples = {cells.unit_key(units[text]): text for text in reversed(units) if numbers[text]}
    named = [units[text] for unit, text in examples.items() if unit]
    if len(named) > 1 or ("" in examples and not _MULTIPLIERS.isdisjoint(examples)):
        one, other = sorted(list(examples.values())[:2], key=(texts := table.texts(at)).index)
        raise InputError(
            f"{table.place(texts.index(other))}, column {table.file.header[at]!r}: {other!r} has "
            f"another unit than {one!r}. Write them alike, or mark the column as ignored"
        )
    return named[0] if named else ""


def _fit_scale(table: TablePart, plain: Scaled, training: Indices) -> Scaled:
    [texts], faults = table.select({plain.name: plain.type})
    values: dict[str, float] = {}
    for row, text in enumerate(texts):
        if row in faults:
            raise faults[row].error(table.place(row))
        if text not in values:
            try:
                values[text] = np.nan if cells.is_missing(text) else plain.read(text)[0]
            except InputError as error:
                advice = "Correct it, or mark the column as categorical or ignored"
                fault = Fault(f"{error}, unlike the rest of the column. {advice}", plain.name)
                raise fault.error(table.place(row)) from None
    known = np.array([values[texts[row]] for row in training])
    known = known[~np.isnan(known)]
    low, high, mean = float(known.min()), float(known.max()), float(known.mean())
    # Rounding gives a constant column a tiny spread.
    std = float(known.std()) if low < high else 1.0
    return replace(plain, mean=mean, std=std, fill=mean, seen=(low, high))


def _fit_categories(
    name: str, texts: list[str], examples: Examples, gap_words: GapWords
) -> CategoryColumn:
    training, gaps = examples.training, gap_words.find(name, texts, examples.notes, is_label=False)
    merged, spellings = merge_spellings(texts), set(texts)
    # A cell finds its category in any letter case, so the gap NA beside Na needs one to itself.
    keys = set(map(cells.value_key, spellings - gaps))
    gaps = {gap for gap in gaps if not gap or cells.value_key(gap) not in keys}
    counts = Counter(None if texts[row] in gaps else merged[row] for row in training)
    named = natural_order({category for category in counts if category is not None})
    categories = (*named, *[None] * (None in counts))
    return CategoryColumn(
        name, categories, tuple(counts[category] / len(training) for category in categories)
    )
