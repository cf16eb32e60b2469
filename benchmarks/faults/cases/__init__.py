"""Every case, under the heading that it has in the docs."""

from benchmarks.faults.cases import annotations, boxes, config, evaluation, healthy, images, ranks, steps

GROUPS = {
    "Boxes": boxes.CASES,
    "Classes, ids and masks": annotations.CASES,
    "Images and label images": images.CASES,
    "Config": config.CASES,
    "Evaluation": evaluation.CASES,
    "Mappers and steps": steps.CASES,
    "Ranks": ranks.CASES,
    "Healthy runs": healthy.CASES,
}
CASES = {case.name: case for group in GROUPS.values() for case in group}
