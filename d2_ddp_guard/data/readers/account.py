"""Reports the files, images and fields of a dataset that its reader did not use, whatever the format.

Shapes are counted by `Export.account`, since a reader returns one `Shape` for each entry.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from d2_ddp_guard.core import MAX_EXAMPLES, Finding, counted, listed
from d2_ddp_guard.data.readers import foreign, textfile
from d2_ddp_guard.data.readers.detect_format import COCO, FORMATS, SUFFIXES, Survey, format_of, title_of
from d2_ddp_guard.data.readers.fields import is_blank
from d2_ddp_guard.data.readers.folders import is_image, stem_of
from d2_ddp_guard.data.readers.image_index import ImageIndex, key_of, key_of_name
from d2_ddp_guard.data.readers.shapes import Format, Labels
from d2_ddp_guard.data.readers.tabular import CSV
from d2_ddp_guard.data.readers.yolo import YOLO
from d2_ddp_guard.data.rules import exports

_READ = (COCO, *FORMATS)
_CONTAINERS = (".parquet", ".tfrecord", ".record", ".mat", ".ndjson", ".geojson", ".xlsx", ".odgt")
_BOX_WORDS = re.compile(r"(?<![a-z])(b?box|bounding|bndbox|x_?min|x1|points|polygon|rect|segmentation)", re.IGNORECASE)
_FOUR_NUMBERS = re.compile(r"(?<![\w.])-?\d[\d.]*([ \t,;]+-?\d[\d.]*){3}")
_PREDICTIONS = re.compile(r'submission|predict|result|detections|"score"|confidence', re.IGNORECASE)
_WORDS = re.compile(r"""[^\s"',;|/\\<>]+""")
_ALTERING = re.compile(r"(b?box.?)?(angle|rotat\w*|theta)(.?(deg|rad)\w*)?|ignored?|deleted|isgroupof", re.IGNORECASE)


@dataclass
class Usage:
    """Records which of a survey's files and images a reader has used."""

    index: ImageIndex | None
    images: set[str] = field(default_factory=set)
    """Those that are in the dataset, or that a finding has named as left out."""
    labelled: set[str] = field(default_factory=set)
    """The keys of the names of the images whose labels were read."""
    files: Mapping[str, Labels] = field(default_factory=dict)
    is_a_choice: bool = False
    """The user has asked for one format or one split, so the rest is left out on purpose."""


@dataclass
class Account:
    """Holds the findings about what a reader left unused, and the remarks on what was not read."""

    findings: list[Finding] = field(default_factory=list)
    not_read: list[str] = field(default_factory=list)


def account_for(name: str, found: Survey, kind: Format | None, usage: Usage) -> Account:
    """Returns a finding for what probably changes the labels, and a line for everything else that is unused."""
    account = Account()
    if kind is not None:
        _add_fields(name, kind, usage.files, account)
    is_per_image = kind is not None and kind.is_per_image
    if usage.index is not None and (found.listing or (kind is not None and not is_per_image)):
        _add_images(name, usage, account, are_notes=bool(found.listing) and not is_per_image)
    _add_files(name, found, usage, account)
    return account


def _add_fields(name: str, kind: Format, files: Mapping[str, Labels], account: Account) -> None:
    counts = Counter[str]()
    examples: dict[str, list[dict[str, object]]] = defaultdict(list)
    for path, labels in files.items():
        if labels.unused:
            counts.update(labels.unused)
        for picture in labels.pictures:
            for shape in picture.shapes:
                if not shape.unused or shape.flaw:
                    continue
                for key, value in shape.unused.items():
                    if not is_blank(value):
                        counts[key] += 1
                        if len(examples[key]) < MAX_EXAMPLES:
                            place = kind.example(path, picture.name, shape.place)
                            examples[key].append(place | {"because": f'its "{key}" is {value}'})
    for key in [each for each in examples if _ALTERING.fullmatch(each.rpartition("/")[2])]:
        account.findings.append(exports.field_unread(name, key, counts.pop(key), examples[key]))
    if counts:
        shown = [f'"{key}" ({count:,})' for key, count in counts.items()]
        account.not_read.append(f"the {'field' if len(shown) == 1 else 'fields'} {listed(shown, 12)}")


def _add_images(name: str, usage: Usage, account: Account, *, are_notes: bool) -> None:
    """Adds the unused images to `account`.

    With `are_notes`, those that lie among used ones get a finding, as they do in `pairing`.
    """
    assert usage.index is not None
    among, apart = [], []
    for images in usage.index.in_folder.values():
        unused = [path for path in images if path not in usage.images]
        if are_notes and not usage.is_a_choice and len(unused) < len(images):
            among += unused
        else:
            apart += unused
    if among:
        account.findings.append(exports.images_unnamed(name, among, len(among) + len(usage.images)))
    if apart:
        places = listed(list(dict.fromkeys(os.path.dirname(each) or os.curdir for each in apart)), 3)
        account.not_read.append(f"{counted(len(apart), 'image')} for which no label was read, in {places}")


def _add_files(name: str, found: Survey, usage: Usage, account: Account) -> None:
    used = {*found.files, *found.copies}
    unread = [path for path in found.listing if path not in used and path.lower().endswith((*SUFFIXES, *_CONTAINERS))]
    images = {key_of(stem_of(path)) for path in usage.index.files} if unread and usage.index else set()
    by_format: dict[str, list[str]] = defaultdict(list)
    lost: dict[str, dict[str, set[str]]] = defaultdict(dict)
    for path in unread:
        key, head = _format_of(path, images), textfile.head_of(path)
        if not key and path.lower().endswith(".txt") and not _FOUR_NUMBERS.search(head):
            continue  # it is prose, or a list of classes or of images
        by_format[key].append(path)
        is_of_a_model = _PREDICTIONS.search(f"{os.path.relpath(path, found.root)} {head[:2000]}")
        if usage.is_a_choice or path in found.rivals or is_of_a_model or not (key or _seems_to_hold_shapes(path, head)):
            continue
        if unlabelled := set(_images_named_by(path, images)) - usage.labelled:
            lost[key][path] = unlabelled
    for key, files in lost.items():
        fix = f"to read those files instead, give their folder with --read-as {key}"
        fix = fix if key in _READ else foreign.ADVICE
        count = len(set().union(*files.values()))
        account.findings.append(exports.files_unread(name, _title(key), list(files), count, len(usage.labelled), fix))
    for key, paths in sorted(by_format.items(), reverse=True):
        what = f"files in the {_title(key)} format" if key else "files that are not annotations of a known format"
        account.not_read.append(f"{what}: {listed(paths, 3)}")


def _format_of(path: str, images: Collection[str]) -> str:
    """Returns the id of a format that is read, the name of one that is refused, or nothing."""
    key = format_of(path, loosely=True)
    if key == YOLO.id and key_of(stem_of(path)) not in images:  # any text file may hold a row of numbers
        return ""
    return key or foreign.format_of(path) or ""


def _title(key: str) -> str:
    return title_of(key) if key in _READ else key


def _seems_to_hold_shapes(path: str, head: str) -> bool:
    if path.lower().endswith(".txt"):
        return bool(_FOUR_NUMBERS.search(head))
    is_table = path.lower().endswith(CSV.suffixes)
    return bool(_BOX_WORDS.search(head) and (not is_table or _FOUR_NUMBERS.search(head)))


def _images_named_by(path: str, images: Collection[str]) -> Iterator[str]:
    """Yields the keys of the images that a file is named after or, failing that, mentions."""
    if (own := key_of_name(stem_of(path))) in images:
        yield own
        return
    for line in textfile.head_of(path, textfile.MOST_BYTES).splitlines():
        for place, word in enumerate(_WORDS.findall(line)):
            # A bare number is more likely a coordinate than the name of an image.
            if (is_image(word) or (place == 0 and not word.isdecimal())) and (key := key_of_name(word)) in images:
                yield key
