"""The pages in a real Chromium."""

import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

from testing.records import edited, every
from tests.report.pages import AS_XYXY, MARKUP, STOP, begin, checked, end, incident, report

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")

_FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
_FLAGS += "--disable-component-update --disable-sync --enable-logging=stderr"
# The pages allow no script, so one outside them does the measuring.
_MEASURE = """<pre id="result"></pre><script>onload = () => result.textContent = JSON.stringify(
  [...document.querySelectorAll("iframe")].map(({contentDocument: page}) => {
    page.querySelectorAll("details").forEach(each => each.open = true);
    return {overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth, title: page.title};
  }))</script>"""


def browse(path, *flags):
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    profile = f"--user-data-dir={path.parent / 'profile'}"
    command = [CHROMIUM, *_FLAGS.split(), *as_root, profile, *flags, path.as_uri()]
    return subprocess.run(command, capture_output=True, text=True, timeout=90, check=True)


def failed_run(folder):
    begin(folder)
    end(folder, [STOP], host="a-long-host-name" * 9)
    incident(folder)
    return report(folder)


@pytest.mark.parametrize(("scheme", "background"), [(1, (246, 247, 249)), (0, (18, 21, 26))], ids=["light", "dark"])
def test_the_style_the_picture_and_its_boxes_are_painted(tmp_path, scheme, background):
    failed_run(tmp_path)
    flags = [f"--screenshot={tmp_path / 'shot.png'}", "--window-size=1200,1200"]
    run = browse(tmp_path / "guard" / "report.html", *flags, f"--blink-settings=preferredColorScheme={scheme}")
    assert "CONSOLE" not in run.stderr
    pixels = np.asarray(Image.open(tmp_path / "shot.png").convert("RGB")).astype(int)

    def where(colour):
        return np.argwhere(np.abs(pixels - colour).max(axis=2) < 8)

    picture, box = where((250, 220, 0)), where((255, 45, 69))
    assert tuple(pixels[2, 2]) == background and len(picture) > 50_000 and len(box) > 50
    assert (box.min(axis=0) > picture.min(axis=0)).all() and (box.max(axis=0) < picture.max(axis=0)).all()


def test_pages_fit_a_phone_and_would_run_no_script(shapes, tmp_path):
    edits = (AS_XYXY, every("categories", name="W" * 200), every("images", file_name=MARKUP * 3))
    pages = [
        failed_run(tmp_path),
        checked(tmp_path, edited(shapes, tmp_path, lambda coco: [each(coco) for each in edits])),
    ]
    planted = "<script>document.title = 'ran'</script></body>"
    frames = [
        f'<iframe width="340" srcdoc="{html.escape(page.source.replace("</body>", planted))}"></iframe>'
        for page in pages
    ]
    (tmp_path / "phone.html").write_text('<meta charset="utf-8">' + "".join(frames) + _MEASURE, encoding="utf-8")
    dom = browse(tmp_path / "phone.html", "--dump-dom").stdout
    results = json.loads(html.unescape(re.search('<pre id="result">(.*?)</pre>', dom)[1]))
    assert [(each["overflow"], each["title"].split()[0]) for each in results] == [(0, "Stopped"), (0, "Found")]
