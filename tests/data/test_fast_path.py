from hypothesis import given, settings
from hypothesis import strategies as st

from d2_ddp_guard.data.checks import find_faults, is_plainly_sound
from d2_ddp_guard.data.readers.records import table_from_records
from d2_ddp_guard.data.rules.classes import Head

SOUND = {"bbox": [2, 3, 8.5, 9], "bbox_mode": 0, "category_id": 2}
NUMBERS = st.sampled_from([-2, -0.5, 0, 0.5, 1, 3, 10, 19.5, 20, 21, 21.5, float("nan"), float("inf"), None, "3", True])
CHANGES = st.fixed_dictionaries(
    {},
    optional={
        "bbox": st.lists(NUMBERS, min_size=4, max_size=4) | st.lists(NUMBERS),
        "bbox_mode": st.sampled_from([0, 1, 2, 4, 1.0, True, None, "XYXY_ABS"]),
        "category_id": st.sampled_from([-1, 0, 3, 1.5, "1", None]),
        "iscrowd": st.sampled_from([0, 1, "0"]),
    },
)


def record_with(changes):
    return {"file_name": "a.png", "width": 20, "height": 20, "annotations": [SOUND, {**SOUND, **changes}]}


@settings(max_examples=600)
@given(CHANGES)
def test_the_fast_path_never_clears_what_the_rules_would_report(changes):
    record = record_with(changes)
    if is_plainly_sound(record, 3):
        assert find_faults(table_from_records([record], masks=False, name="a record"), Head(3)) == []


def test_it_clears_an_ordinary_record_in_either_mode():
    assert is_plainly_sound(record_with({"bbox_mode": 1}), 3) and not is_plainly_sound(record_with({}), 2)
