"""Chooses the figures for findings and incidents, within what a page can hold."""

import os
from collections.abc import Sequence

from d2_ddp_guard.core import Finding
from d2_ddp_guard.data.summary import NOTHING_TO_SEE, Exhibit, View
from d2_ddp_guard.report.figures import Figure, draw
from d2_ddp_guard.report.folder import StoredIncident
from d2_ddp_guard.report.pictures import Picture, PictureCache

_MOST_FIGURES, _MOST_FOR_A_FINDING, _MOST_SAMPLES = 48, 3, 8


class Gallery:
    """Those who ask first are served, so ask for the worst first."""

    def __init__(self, exhibits: Sequence[Exhibit], working_dir: str = "") -> None:
        self.cache = PictureCache()
        self.left_out = 0
        self._exhibits, self._working_dir = exhibits, working_dir
        self._room = _MOST_FIGURES
        self._in_incidents: set[str | None] = set()

    def of_finding(self, finding: Finding) -> list[Figure]:
        exhibits = [each for each in self._exhibits if (each.rule, each.message) == (finding.rule, finding.message)]
        if exhibits:
            return [self._of_exhibit(each) for each in exhibits[:_MOST_FOR_A_FINDING] if self._take_room()]
        if finding.rule in NOTHING_TO_SEE:
            return []
        # Mid-run, a box is in the mapper's coordinates, and would be drawn in the wrong place on the file.
        names = [name for each in finding.examples if isinstance(name := each.get("file_name"), str)]
        figures = []
        for name in [each for each in dict.fromkeys(names) if each not in self._in_incidents][:_MOST_FOR_A_FINDING]:
            if self._room and isinstance(picture := self._find(name), Picture) and self._take_room():
                figures.append(draw(name, picture, None, [View("", [])]))
                figures[-1].notes.append("The file as it is stored, without boxes.")
        return figures

    def of_incident(self, stored: StoredIncident) -> list[Figure]:
        figures = []
        for sample in sorted(stored.incident.samples, key=lambda each: not each.guilty)[:_MOST_SAMPLES]:
            if not self._take_room():
                continue
            picture = self.cache.picture_within(stored.path, sample.picture) if sample.picture else "none was stored"
            name = sample.file_name or ("an image" if sample.image_id is None else f"image {sample.image_id}")
            figures.append(draw(name, picture, sample.size, [View("", sample.boxes)], sample.labels, sample.faulty))
            figures[-1].guilty = sample.guilty
            if stored.is_latest and isinstance(picture, Picture):
                self._in_incidents.add(sample.file_name)
        return figures

    def _of_exhibit(self, exhibit: Exhibit) -> Figure:
        picture = self._find(exhibit.file_name) if exhibit.file_name else "the record names no file"
        size = picture.size if isinstance(picture, Picture) else exhibit.size
        views = [exhibit.as_read, exhibit.as_meant] if exhibit.as_meant else [exhibit.as_read]
        return draw(exhibit.file_name or "", picture, size, views, exhibit.labels, exhibit.faulty, exhibit.objects)

    def _find(self, name: str) -> Picture | str:
        """From where the run was started, or from here if that place is gone."""
        as_the_run_saw_it = os.path.join(self._working_dir, name)
        return self.cache.picture(as_the_run_saw_it if os.path.lexists(as_the_run_saw_it) else name)

    def _take_room(self) -> bool:
        if not self._room:
            self.left_out += 1
            return False
        self._room -= 1
        return True
