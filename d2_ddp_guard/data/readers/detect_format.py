"""Finds which format a file or a folder is in, and which of its files are annotations."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from d2_ddp_guard.core import Finding, GuardError, counted, listed
from d2_ddp_guard.data.progress import with_progress
from d2_ddp_guard.data.readers import copies, folders, foreign, textfile, yolo_lists
from d2_ddp_guard.data.readers.choices import Choices
from d2_ddp_guard.data.readers.createml import CREATEML
from d2_ddp_guard.data.readers.cvat import CVAT
from d2_ddp_guard.data.readers.folders import (
    IMAGE_FOLDER,
    LABEL_FOLDER,
    base_name,
    folder_of,
    is_image,
    stem_of,
    suffix_of,
)
from d2_ddp_guard.data.readers.huggingface import HUGGING_FACE
from d2_ddp_guard.data.readers.image_index import key_of
from d2_ddp_guard.data.readers.jsonfile import refuse
from d2_ddp_guard.data.readers.label_studio import LABEL_STUDIO
from d2_ddp_guard.data.readers.labelme import LABELME
from d2_ddp_guard.data.readers.labelme_xml import LABELME_XML
from d2_ddp_guard.data.readers.tabular import CSV
from d2_ddp_guard.data.readers.via import VIA
from d2_ddp_guard.data.readers.voc import VOC
from d2_ddp_guard.data.readers.yolo import YOLO
from d2_ddp_guard.data.readers.yolo_lists import Description
from d2_ddp_guard.data.rules.exports import several_formats
from d2_ddp_guard.data.rules.sources import unreadable
from d2_ddp_guard.runtime.cores import map_in_order

COCO = "coco"
# The first whose `sniff` takes a file has it.
FORMATS = {
    each.id: each for each in (YOLO, LABELME, LABELME_XML, VOC, VIA, CVAT, LABEL_STUDIO, CREATEML, CSV, HUGGING_FACE)
}
SUFFIXES = (".json", ".jsonl", ".xml", ".csv", ".tsv", ".txt")

_PER_IMAGE = {each.id for each in FORMATS.values() if each.is_per_image}
_COCO_LISTS = re.compile(r'"(images|categories|annotations)"\s*:\s*\[')
_COCO_KEYS = re.compile(r'"(file_name|coco_url|image_id|category_id|supercategory|synset)"\s*:')
_CACHE_OF_AN_EVALUATOR = "_coco_format.json"


@dataclass
class Survey:
    """Holds the format and the annotation files that were found at a path."""

    root: str
    """The folder that was given, or that of the file."""
    format: str
    files: list[str]
    listing: Sequence[str] = ()
    """Every file that was seen. Empty if one annotation file was given."""
    description: Description | None = None
    """The data.yaml that was given, or that lies in the folder."""
    copies: dict[str, list[str]] = field(default_factory=dict)
    """The files of another format that only repeat some of `files`, each with those."""
    rivals: Collection[str] = ()
    """The files of another format that one of `findings` names."""
    findings: list[Finding] = field(default_factory=list)


def survey(path: str, choices: Choices, *, prefers_voc: bool = False) -> Survey:
    """Finds the format and the annotation files at `path`.

    Raises GuardError if there are no annotations, or some in two formats.

    With `prefers_voc`, a folder that is laid out as Pascal VOC is taken for that whatever else it holds.
    """
    if choices.read_as not in (None, COCO, *FORMATS):
        refuse(path, f'there is no format "{choices.read_as}"; there are {listed([COCO, *FORMATS], 20)}')
    if os.path.isdir(path):
        return _of_folder(path, choices, prefers_voc)
    root, suffix = folder_of(path) or os.curdir, suffix_of(path)
    if suffix in (".yaml", ".yml"):
        return _of_description(yolo_lists.read_description(path))
    if title := foreign.format_of(path):
        refuse(path, f"it is in the {title} format, which is not read; {foreign.ADVICE}")
    if os.path.isfile(path) and (yolo_lists.is_class_list(path) or suffix == ".data"):
        return _of_folder(root, Choices(read_as=YOLO.id), False)
    by_suffix = {".xml": VOC.id, ".csv": CSV.id, ".tsv": CSV.id}.get(suffix, COCO)
    found = choices.read_as or format_of(path, loosely=True) or by_suffix
    head = textfile.head_of(path) if suffix == ".txt" else ""
    if found == COCO and head and not head.startswith(("{", "[")):
        if not (CSV.sniff(head) or CSV.sniff_loosely(head)):
            refuse(path, f"it is not a YOLO label file, where {YOLO.layout}; give the dataset's folder")
        found = CSV.id
    return Survey(root, found, [path])


def format_of(path: str, *, loosely: bool = False) -> str | None:
    """Returns the id of the format that a file starts in, if it is one of those that are read."""
    suffix, head = suffix_of(path), textfile.head_of(path)
    if suffix == ".json" and head.startswith("{") and _COCO_LISTS.search(head) and _COCO_KEYS.search(head):
        return LABEL_STUDIO.id if '"from_name"' in head else COCO
    for each in FORMATS.values():
        if suffix in each.suffixes and (each.sniff(head) or (loosely and each.sniff_loosely(head))):
            return each.id
    return None


def title_of(key: str) -> str:
    return FORMATS[key].title if key in FORMATS else "COCO"


def _of_description(description: Description) -> Survey:
    root, places = description.folder, description.places()
    places += [root] if description.not_found or not places else []  # the folders' own names may tell
    listing = _files_in(places)
    if not (files := _yolo_files_in(listing)):
        _refuse_foreign(description.path, listing + _files_in([root]))
        entries = [f"{name}: {entry}" for name, each in description.not_found.items() for entry in each]
        missing = f"; these paths do not exist: {listed(entries)}" if entries else ""
        refuse(description.path, f"it describes a YOLO dataset, but no label file was found near it{missing}")
    return Survey(root, YOLO.id, files, listing, description)


def _files_in(places: Sequence[str]) -> list[str]:
    """Walks each folder once, also where one of `places` lies inside another."""
    by_path = {Path(os.path.abspath(place)): place for place in places}
    outermost = (place for path, place in by_path.items() if by_path.keys().isdisjoint(path.parents))
    return [path for place in outermost for path in folders.walk(place)]


def _yolo_files_in(listing: Sequence[str]) -> list[str]:
    return _by_format([path for path in listing if is_image(path) or path.lower().endswith(".txt")])[0].get(YOLO.id, [])


def _of_folder(root: str, choices: Choices, prefers_voc: bool) -> Survey:
    listing, read_as = list(folders.walk(root)), choices.read_as
    found, unknown = _by_format(listing)
    if not found and (twins := folders.twins_of(root, IMAGE_FOLDER, LABEL_FOLDER)):
        found, unknown = _by_format(listing := [*listing, *folders.walk(twins[0])])
    descriptions = [path for path in yolo_lists.lists_among(listing) if yolo_lists.is_description(path)]
    if not found and descriptions and read_as in (None, YOLO.id):
        return _of_description(yolo_lists.read_description(descriptions[0]))
    if not found or read_as not in (None, *found) or choices.image_from:
        for path in unknown:
            if key := format_of(path, loosely=True):
                found.setdefault(key, []).append(path)
    if not found or read_as not in (None, *found):
        _refuse_foreign(root, [] if found else listing)
        if read_as is None and len(unknown) == 1:  # its own reader says best what is wrong with it
            return survey(unknown[0], choices)
        refuse(root, _what_it_holds(read_as, listing, list(_holdings(found).values()), unknown))
    repeated = _take_copies(found, unknown) if read_as is None else {}
    chosen = read_as or max(found, key=lambda key: (len(found[key]), key == VOC.id))
    result = Survey(root, chosen, found[chosen], listing, copies=repeated)
    if read_as is None and len(found) > 1:
        _allow_rivals(result, found, prefers_voc)
    if chosen == YOLO.id:
        _follow_description(result)
    return result


def _take_copies(found: dict[str, list[str]], unknown: Sequence[str]) -> dict[str, list[str]]:
    """Takes out of `found` the tables and COCO files that only repeat its Pascal VOC files."""
    if VOC.id not in found:
        return {}
    tables = [*found.get(CSV.id, []), *(path for path in unknown if format_of(path, loosely=True) == CSV.id)]
    repeated = copies.copies_of(found[VOC.id], tables, found.get(COCO, [])) if tables or COCO in found else {}
    # As a table with unusual names gives way to the VOC files, it does not divide them into splits either.
    repeated = {path: [] if path in unknown else originals for path, originals in repeated.items()}
    for key in found.keys() & {CSV.id, COCO}:
        found[key] = [path for path in found[key] if path not in repeated]
        if not found[key]:
            del found[key]
    return repeated


def _allow_rivals(result: Survey, found: dict[str, list[str]], prefers_voc: bool) -> None:
    """Raises GuardError for a folder in several formats, unless it can go on as Pascal VOC with a warning."""
    root, holdings = result.root, _holdings(found)
    how = f"name the file or the subfolder that is meant, or choose with --read-as {' | '.join(found)}"
    own_places = os.path.normpath(root), os.path.normpath(os.path.join(root, "Annotations"))
    is_voc_folder = result.format == VOC.id and (os.path.dirname(result.files[0]) or os.curdir) in own_places
    if not (prefers_voc and is_voc_folder):
        refusal = unreadable(root, f"it holds annotations in {len(found)} formats; {how}")
        raise GuardError([replace(refusal, evidence=list(holdings.values()))])
    result.findings.append(several_formats(root, holdings.pop(VOC.id), list(holdings.values()), how))
    result.rivals = {path for key in holdings for path in found[key]}


def _follow_description(result: Survey) -> None:
    """Adds the folder's own data.yaml, and the files outside the folder that it leads to."""
    description = yolo_lists.description_for(result.root, result.listing)
    if description is not None and folders.is_within(description.path, result.root):
        outside = _files_in([each for each in description.places() if not folders.is_within(each, result.root)])
        result.description = description
        result.listing = list(dict.fromkeys([*result.listing, *outside]))
        result.files = list(dict.fromkeys([*result.files, *_yolo_files_in(outside)]))


def _refuse_foreign(name: str, listing: Sequence[str]) -> None:
    """Raises GuardError if `listing` holds annotations in a format that is known and not read."""
    for path in listing:
        if title := foreign.format_of(path):
            refuse(
                name, f"its annotations, such as {path}, are in the {title} format, which is not read; {foreign.ADVICE}"
            )
    if os.path.isdir(name) and (mask := foreign.mask_among(listing, name)):
        refuse(name, f"its labels seem to be PNG masks, such as {mask}, which are not read; {foreign.ADVICE}")


def _by_format(listing: Sequence[str]) -> tuple[dict[str, list[str]], list[str]]:
    """Returns the annotation files by format, and the JSON, XML and CSV files that are of no format."""
    candidates = [
        path
        for path in listing
        if path.lower().endswith(SUFFIXES)
        and not yolo_lists.is_class_list(path)
        and not path.endswith(_CACHE_OF_AN_EVALUATOR)
    ]
    shown = with_progress(candidates, "finding the format")
    formats = dict(zip(shown, map_in_order(format_of, candidates), strict=True))
    image_stems = cache(lambda: {key_of(stem_of(path)) for path in listing if is_image(path)})

    def is_placed_as_a_label(path: str) -> bool:
        folder_names = folders.parts_of(os.path.abspath(folder_of(path)))[-2:]
        return key_of(stem_of(path)) in image_stems() or any(map(LABEL_FOLDER.fullmatch, folder_names))

    # Any text file may hold a row of numbers.
    has_others = set(formats.values()) - {None, YOLO.id}
    if has_others and not any(is_placed_as_a_label(path) for path, key in formats.items() if key == YOLO.id):
        formats = {path: None if key == YOLO.id else key for path, key in formats.items()}

    # A file that is empty or damaged is known by its company, so that it is reported and not passed over.
    per_image = [(_place_of(path), key) for path, key in formats.items() if key in _PER_IMAGE]
    by_place = dict(per_image)
    by_suffix = {suffix: key for (_, suffix), key in per_image}
    by_name = {base_name(path): key for path, key in formats.items() if key}
    found: dict[str, list[str]] = defaultdict(list)
    for path, key in formats.items():
        if key is None and _place_of(path) not in by_place and foreign.format_of(path):
            continue
        if key is None and key_of(stem_of(path)) in image_stems():
            key = by_suffix.get(_place_of(path)[1])
        elif key is None and (neighbours := by_place.get(_place_of(path))):
            is_like_them = _is_label_text(path) if neighbours == YOLO.id else is_placed_as_a_label(path)
            key = neighbours if is_like_them or path.lower().endswith(".xml") else None
        found[key or by_name.get(base_name(path)) or ""].append(path)
    unknown = found.pop("", [])
    texts = [] if found else [path for path in unknown if _is_label_text(path) and is_placed_as_a_label(path)]
    if texts and len(unknown) == len(formats):  # an empty file among DOTA's is not YOLO
        found[YOLO.id] = texts
    return dict(found), [path for path in unknown if not path.lower().endswith(".txt")]


def _place_of(path: str) -> tuple[str, str]:
    return folder_of(path), suffix_of(path)


def _is_label_text(path: str) -> bool:
    """True for a text file that is empty, or has a number and more on its first line. Prose has not."""
    return path.lower().endswith(".txt") and bool(re.match(r"$|-?\d+[ \t,;]+[-\d.]", textfile.head_of(path)))


def _holdings(found: dict[str, list[str]]) -> dict[str, str]:
    return {key: f"{title_of(key)} ({_located(files)})" for key, files in found.items()}


def _located(files: Sequence[str]) -> str:
    if len(files) == 1:
        return files[0]
    places = dict.fromkeys(os.path.dirname(each) or os.curdir for each in files)
    return f"{len(files):,} files in {listed(list(places), 2)}"


def _what_it_holds(wanted: str | None, listing: Sequence[str], holdings: Sequence[str], unknown: Sequence[str]) -> str:
    if wanted and holdings:
        return f"it holds no {title_of(wanted)} annotations, but {listed(holdings)}"
    archives = [path for path in listing if path.lower().endswith((".zip", ".tar", ".gz", ".tgz", ".rar", ".7z"))]
    images = counted(sum(map(is_image, listing)), "image")
    hints = [f"check one of these by itself to see why it is not read: {listed(unknown, 3)}"] if unknown else []
    stems = {stem_of(path) for path in listing if is_image(path)}
    if text := next((path for path in listing if path.lower().endswith(".txt") and stem_of(path) in stems), None):
        line = textfile.head_of(text).partition("\n")[0].strip()
        hints.append(f"{text} starts with {line[:60]!r}, but in YOLO {YOLO.layout}, and the class is a number")
    hints += [f"unpack {listed(archives, 3)} first"] if archives else []
    titles = listed(["COCO", *(each.title for each in FORMATS.values())], 20)
    return "; ".join([f"it has {images}, but no annotations in a format that is read ({titles})", *hints])
