"""How a column's cells become values: as numbers, or as the index of one of the plan's classes."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from neurofed_common.errors import NeuroFedError
from neurofed_node.datasets import numbers
from neurofed_node.datasets.tables import heading
from neurofed_node.settings import LabelSource

Reading = tuple[float | None, str | None]  # the value; and why there is none, or how it was interpreted
Describe = Callable[[], Mapping[str, Any]]  # the column's entry in its sidecar

log = logging.getLogger(__name__)

_PER_YEAR = {"y|yrs?|years?": 1.0, "mos?|mths?|months?": 12.0, "w|wks?|weeks?": 365.25 / 7, "d|days?": 365.25}
_AGES = (-1, 125)  # years, from before birth
_SYNONYMS = ({"m", "male", "man"}, {"f", "female", "woman"})
_MAX_UNKNOWN_SHARE = 0.05  # more is another spelling or another class, and no slip of the hand


class Coding(Protocol):
    def reader(self, cells: Sequence[str], describe: Describe, where: str) -> Callable[[str], Reading]:
        """What reads the cells of one table's column."""

    def require_sound(self, where: str) -> None:
        """Called once every cell has been read."""


class Numbers:
    def __init__(self, label: LabelSource) -> None:
        self._label = label
        self._as_typed: list[float] = []
        self._words: set[str] = set()
        # A person's age now, and not a gestational age or an age gap.
        self._is_age = any(re.fullmatch(r"age(_at_(scan|mri|visit))?", heading(n)) for n in (label.name, label.column))

    def reader(self, cells: Sequence[str], describe: Describe, where: str) -> Callable[[str], Reading]:
        numbers.require_clear_marks(cells, where)
        per_year = _units_per_year(describe().get("Units"), where) if self._is_age else 1.0
        return lambda text: self._read(text, per_year)

    def _read(self, text: str, per_year: float) -> Reading:
        if numbers.is_missing(text):
            return None, None
        try:
            value, note = numbers.parse_number(text)
        except ValueError as error:
            self._words.add(text)
            return None, str(error)
        if value in self._label.missing_values:
            return None, None
        self._as_typed.append(value)
        value /= per_year
        if self._is_age and not _AGES[0] <= value <= _AGES[1] and value not in self._label.real_values:
            return None, f"{value:g} is not an age in years"
        return value, note and f'"{text}" is read as {note}, {value:g}'

    def require_sound(self, where: str) -> None:
        if self._words and not self._as_typed:
            words = ", ".join(sorted(self._words)[:20])
            raise NeuroFedError(f"{where} holds no numbers, but {words}. To predict those, name them in `classes`.")
        numbers.refuse_codes(self._as_typed, self._label.real_values, where)


def _units_per_year(units: object, where: str) -> float:
    if not units:
        return 1.0
    words = re.findall("[a-z]+", str(units).casefold())
    found = [count for pattern, count in _PER_YEAR.items() if any(re.fullmatch(pattern, word) for word in words)]
    if len(found) != 1:
        raise NeuroFedError(f"The sidecar gives {where} in {units!r}. Write years, months, weeks or days.")
    return found[0]


def _spelling(text: str) -> str:
    """`01`, `1.0` and `1,00` are all `1`."""
    text = heading(unicodedata.normalize("NFKC", text))
    return f"{float(text.replace(',', '.')):.12g}" if re.fullmatch(r"[+-]?\d+([.,]\d*)?", text) else text


def classes_among(cells: Iterable[str]) -> list[str]:
    """The classes that a column spells, with the commonest first."""
    names = Counter(
        next((max(same, key=len) for same in _SYNONYMS if text in same), text) for text in map(_spelling, cells)
    )
    return [name for name, _ in names.most_common()]


class Classes:
    """Each class is its spellings, the first of which names it. Case never matters."""

    def __init__(self, label: LabelSource, classes: Sequence[Sequence[str]], exhaustive: bool = True) -> None:
        """Unless the classes are `exhaustive`, any number of people may be in none of them."""
        self._classes, self._exhaustive = classes, exhaustive
        self._missing = {f"{value:.12g}" for value in label.missing_values}
        self._index = {_spelling(text): index for index, spellings in enumerate(classes) for text in spellings}
        for synonyms in _SYNONYMS:
            for known in synonyms & self._index.keys():
                self._index = dict.fromkeys(synonyms, self._index[known]) | self._index
        self._found = Counter[int]()
        self._unknown = Counter[str]()
        self._spellings: set[str] = set()

    def reader(self, cells: Sequence[str], describe: Describe, where: str) -> Callable[[str], Reading]:
        levels = describe().get("Levels")
        meanings = {
            _spelling(code): _spelling(str(level.get("Description") if isinstance(level, dict) else level))
            for code, level in (levels.items() if isinstance(levels, dict) else ())
        }
        return lambda text: self._read(text, meanings)

    def _read(self, text: str, meanings: Mapping[str, str]) -> Reading:
        spelling = _spelling(text)
        if spelling in self._missing or (spelling not in self._index and numbers.is_missing(text)):
            return None, None
        self._spellings.add(text)
        # The site's own key to its codes comes first: its 1 may be another site's 2.
        index = self._index.get(meanings.get(spelling, ""), self._index.get(spelling))
        if index is None:
            self._unknown[text] += 1
            return None, f'"{text}" is not {" or ".join(spellings[0] for spellings in self._classes)}'
        self._found[index] += 1
        return index, None

    def require_sound(self, where: str) -> None:
        unknown = self._unknown.total()
        common = unknown > max(1, _MAX_UNKNOWN_SHARE * (unknown + self._found.total()))
        for index, spellings in enumerate(self._classes):
            if not self._exhaustive and not self._found[index]:
                log.warning(
                    '%s has nobody with "%s". It has: %s.', where, spellings[0], ", ".join(sorted(self._spellings)[:20])
                )
        if unknown and self._exhaustive and (common or len(self._found) < len(self._classes)):
            wanted = ", ".join("|".join(spellings) for spellings in self._classes)
            raise NeuroFedError(
                f"{where} has the values {', '.join(sorted(self._spellings)[:20])}, and the classes are {wanted}. "
                f"Add this site's spellings to the plan, as in {self._classes[0][0]}|{min(self._unknown)}, "
                "or leave the other people out with `where`."
            )
