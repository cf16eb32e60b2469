"""Chooses the attribute or the column that holds the class, in the formats that leave this to the user."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from d2_ddp_guard.core import Finding, listed
from d2_ddp_guard.data.readers.jsonfile import refuse
from d2_ddp_guard.data.readers.shapes import NO_CLASSES, Picture
from d2_ddp_guard.data.rules import exports

ONLY_CLASS = "object"

_CLASS_FIELD = re.compile(r"(class|label|category)(e?s|[ _]?name)?", re.IGNORECASE)
_USUAL_FIELD = re.compile(r"type|name|objects?", re.IGNORECASE)
_CLASS_WORD = re.compile(r"class|\bcls|label(?!l?er|l?ed)|categ|type|kind|species|breed|target", re.IGNORECASE)
_NOT_A_CLASS = re.compile(
    r"occlu|trunc|difficult|crowd|ignore|^is_|isgroup|isdepiction|isinside|width|height|depth|conf|score|angle|rotat|"
    r"file|image|img|frame|fold",
    re.IGNORECASE,
)
_DECIMAL = re.compile(r"-?\d*\.\d*[1-9]\d*")
_MOST_CLASSES = 2000

_Row = Mapping[str, str]
_Values = dict[str, Counter[str]]


def tidy(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip())


def choose_class_field(name: str, pictures: Sequence[Picture], chosen: str | None) -> tuple[str, list[Finding]]:
    """Makes each shape's label the value of one field, and counts the other fields as unused.

    Returns where the classes come from, in words, and a warning if that is a guess.
    """
    by_image = [[shape for shape in picture.shapes if shape.flaw is None] for picture in pictures]
    shapes = [shape for each in by_image for shape in each]
    rows = [_tidied(shape.label) if isinstance(shape.label, Mapping) else {} for shape in shapes]
    values, findings = _values_in(rows), list[Finding]()
    if chosen == NO_CLASSES and chosen not in values:
        chosen = None
    elif chosen and chosen not in values:
        others = listed(list(values), 12) or "none"
        refuse(name, f'no shape has a value under "{chosen}"; there are values under: {others}')
    elif not chosen and values:
        chosen, findings = _among_class_fields(name, rows, values)
    elif not chosen:
        chosen, findings = _among_other_fields(name, [[shape.unused or {} for shape in each] for each in by_image])
    for shape, row in zip(shapes, rows, strict=True):
        rest = {**(shape.unused or {}), **row}
        shape.label = rest.pop(chosen, "") if chosen else ONLY_CLASS
        shape.unused = rest or None
    return f'from "{chosen}"' if chosen else "since no field holds one", findings


def _tidied(row: _Row) -> _Row:
    return {key: tidy(value) for key, value in row.items()}


def _values_in(rows: Iterable[_Row]) -> _Values:
    values: _Values = defaultdict(Counter)
    for row in rows:
        for key, value in row.items():
            if value:
                values[key][value] += 1
    return values


def _among_class_fields(name: str, rows: Sequence[_Row], values: _Values) -> tuple[str, list[Finding]]:
    # A class is given to nearly every shape, and tells some apart.
    most = max(each.total() for each in values.values())
    filled = [key for key, each in values.items() if 2 * each.total() > most]
    telling = [key for key in filled if len(values[key]) > 1] or filled
    chosen = [*filter(_CLASS_FIELD.fullmatch, filled), *filter(_USUAL_FIELD.fullmatch, telling), *telling][0]
    rivals = [key for key in filled if key != chosen and (key in telling or _USUAL_FIELD.fullmatch(key))]
    rivals = [key for key in rivals if not _group_alike(rows, key, chosen)]
    return chosen, [exports.several_class_fields(name, chosen, _shown(values, [chosen, *rivals]))] if rivals else []


def _among_other_fields(name: str, images: Sequence[Sequence[_Row]]) -> tuple[str | None, list[Finding]]:
    """Guesses among columns with unknown names.

    One is taken if its name speaks of a class, or if it holds words that differ within an image. Any other may well
    describe the images, as the site or the camera does, so it is only named.
    """
    values, total = _values_in(row for rows in images for row in rows), sum(map(len, images))
    possible = [key for key, each in values.items() if _could_be_classes(key, each, total)]
    worded = [
        key for key in possible if not all(value.lstrip("-").replace(".", "").isdecimal() for value in values[key])
    ]
    varying = [key for key in worded if any(len({row.get(key) for row in rows}) > 1 for rows in images)]
    chosen = next(iter([*filter(_CLASS_WORD.search, [*worded, *possible]), *varying]), None)
    if not possible:
        return None, []
    return chosen, [exports.class_field_guessed(name, chosen, _shown(values, possible), NO_CLASSES)]


def _could_be_classes(key: str, values: Counter[str], total: int) -> bool:
    if _NOT_A_CLASS.search(key) or 2 * values.total() <= total or any(map(_DECIMAL.fullmatch, values)):
        return False
    return 1 < len(values) <= min(total if _CLASS_WORD.search(key) else max(2, total // 2), _MOST_CLASSES)


def _shown(values: _Values, keys: Sequence[str]) -> dict[str, list[str]]:
    return {key: [value for value, _ in values[key].most_common()] for key in keys}


def _group_alike(rows: Sequence[_Row], first: str, second: str) -> bool:
    """True if the two fields divide the shapes in the same way, as a class's name and its id do."""
    pairs = {(row.get(first, ""), row.get(second, "")) for row in rows}
    return len(pairs) == len({each for each, _ in pairs}) == len({each for _, each in pairs})
