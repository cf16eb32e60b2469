from pathlib import Path

from tests.mm import NEEDS_MMDET
from tests.test_integrations import recipe

pytestmark = NEEDS_MMDET


def follow(rank, shapes):
    from tests.mm import runners

    unguarded = runners.CONFIG.read_text().replace(recipe("MMDetection 3"), "")
    assert "Guard" not in unguarded
    Path(f"base{rank}.py").write_text(unguarded)
    Path(f"config{rank}.py").write_text(f'_base_ = "base{rank}.py"\n{recipe("MMDetection 3")}')
    runners.finish(runners.config(shapes, {"model.bbox_head.num_classes": 2}, path=f"config{rank}.py"))


def test_the_recipe_in_the_docs_turns_the_guard_on(ranks, shapes):
    assert ranks(follow, shapes).stopped_by("num-classes-too-small").fix == "set model.bbox_head.num_classes to 3"
