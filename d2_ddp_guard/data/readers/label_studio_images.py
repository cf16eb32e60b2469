"""Tells which image of a Label Studio task each region was drawn on.

A region's "to_name" is the name of an <Image> tag. Only the project's config, which is not exported, ties that tag to
a key of the task's data. As a rule the two have the same name.
"""

import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

from d2_ddp_guard.core import Finding, listed
from d2_ddp_guard.data.readers import jsonfile
from d2_ddp_guard.data.readers.fields import Fields
from d2_ddp_guard.data.readers.folders import is_image
from d2_ddp_guard.data.readers.shapes import name_of
from d2_ddp_guard.data.rules import exports

_USUAL_WORDS = re.compile(r"image|img|url|[\W_]")


class ImageChooser:
    """Chooses the image that a region belongs to, in a task that may hold several."""

    def __init__(self, path: str, regions: Sequence[Fields], image_from: str | None) -> None:
        """Takes all the `regions` of the file, which show the <Image> tags that were drawn on."""
        self._path, self._image_from = path, image_from
        self._tags = list(dict.fromkeys(name_of(each["to_name"]) for each in regions)) or [""]
        self.guesses: list[Finding] = []

    def choose(self, data: Fields, regions: Sequence[Fields]) -> tuple[list[str], list[str | None]]:
        """Returns the task's images that were offered for labelling, and each region's image or None."""
        images = _images_in(data, self._image_from)
        if not images:
            return [], [None] * len(regions)
        shown = {tag: images[key] for tag in self._tags if (key := self._key_for(tag, list(images))) is not None}
        chosen = []
        for region in regions:
            names, index = shown.get(name_of(region["to_name"]), []), region["item_index"] or 0
            chosen.append(names[index] if isinstance(index, int) and 0 <= index < len(names) else None)
        offered = [name for names in shown.values() for name in names] or next(iter(images.values()))
        return list(dict.fromkeys(offered)), chosen

    def _key_for(self, tag: str, keys: Sequence[str]) -> str | None:
        if len(keys) == 1:
            return keys[0]
        if self._image_from and len(self._tags) == 1:
            if self._image_from not in keys:
                jsonfile.refuse(self._path, f'a task has no image under "{self._image_from}", but under {listed(keys)}')
            return self._image_from
        alike = [key for key in keys if key == tag] or [key for key in keys if tag and _core(key) == _core(tag)]
        if len(alike) == 1:
            return alike[0]
        if len(self._tags) > 1:
            return None
        self.guesses = [exports.several_image_fields(self._path, keys)]
        return keys[0]


def _core(name: str) -> str:
    """Returns what tells an image from the others, such as "left" in "img-left" and in "left_image"."""
    return _USUAL_WORDS.sub("", name.lower())


def _images_in(data: Fields, image_from: str | None) -> dict[str, list[str]]:
    """Returns the images under each key of a task's data. An <Image> with a valueList shows a list of them."""
    texts = {key: _file_names(value) for key, value in data.items()}
    images = {key: names for key, names in texts.items() if names and (key == image_from or is_image(names[0]))}
    return images or ({"image": texts["image"]} if texts.get("image") else {})


def _file_names(value: Any) -> list[str]:
    urls = value if isinstance(value, list) else [value]
    if not all(url and isinstance(url, str) for url in urls):
        return []
    return [unquote(url.partition("?d=")[2] or url.partition("?")[0]) for url in urls]
