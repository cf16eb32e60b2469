import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from d2_ddp_guard.data.repair import encoding, loading
from d2_ddp_guard.data.repair import fields as repairs
from d2_ddp_guard.data.repair.changes import Repair

texts = st.text(max_size=3) | st.sampled_from(["null", "NaN", "\ud800"])
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.just(10**30) | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=8,
)


numbers = st.integers(-9, 999) | st.floats(-9, 999) | st.sampled_from([float("nan"), True, "3", 10**305])
polygons = st.lists(st.lists(numbers, min_size=5, max_size=8) | st.just([1, 2.5, 3, 4, 5, 6]), max_size=2)
fields = st.dictionaries(texts, values, max_size=2)
masks = st.fixed_dictionaries({}, optional={"segmentation": polygons | values})
annotations = st.builds(lambda own, mask: {**mask, **own}, fields, masks)


@given(fields, st.lists(annotations, max_size=3), st.sampled_from([None, 2]))
def test_fix_reads_and_writes_any_content_as_pythons_own_json_module_does(others, annotations, indent):
    stored = json.dumps({**others, "annotations": annotations}, indent=indent)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encoding, "_ENTRIES_AT_A_TIME", 2)
        patch.setattr(loading, "_ANNOTATIONS_AT_A_TIME", 2)
        written = encoding.to_json(loading.content_of(stored.encode(), "a.json"))
    assert written.isascii() and b"\n" not in written
    assert repr(json.loads(written)) == repr(json.loads(stored))


@given(polygons)
def test_polygons_stay_text_only_if_no_repair_would_change_them(parts):
    stored = json.dumps({"images": [], "annotations": [{"segmentation": parts}]})
    contents = loading.content_of(stored.encode(), "a.json"), json.loads(stored)
    jobs = [Repair(content, "a.json", None) for content in contents]
    for job in jobs:
        repairs.numbers_in_text(job)
        repairs.polygons(job)
    assert json.loads(jobs[0].encoded()) == json.loads(jobs[1].encoded()) and jobs[0].changes == jobs[1].changes
