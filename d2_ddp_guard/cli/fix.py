"""`d2-guard fix`: write a repaired copy of a COCO file, or any other dataset as COCO."""

import argparse
import os
from collections.abc import Sequence
from typing import Any

from d2_ddp_guard.cli.usage import add_reading_flags, refuse_to_replace, say, show, write_output
from d2_ddp_guard.core import Finding, UsageError, counted, errors_in, near

HELP = "write a repaired copy of a COCO file, or convert another format to COCO"
_FORMATS = ("xywh", "xyxy", "cxcywh", "yxyx", "yxhw")  # the keys of BOX_FORMATS, which --help must not wait to import


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", metavar="PATH", help="an annotation file, or an exported dataset folder; it is never changed")
    where = "several splits go to OUT.train.json and OUT.val.json, or into a folder if the name ends with /"
    add("-o", "--output", required=True, metavar="OUT.json", help=where)
    add(
        "--images",
        metavar="DIR",
        help="the image folder, used to correct image sizes and file names; by default it is looked for near PATH",
    )
    add(
        "--box-format",
        choices=_FORMATS,
        help="the format of the stored boxes, for when it cannot be inferred from the data",
    )
    add("--masks-from-boxes", action="store_true", help="use its box as the mask of each object that has none")
    add_reading_flags(parser)
    add("--force", action="store_true", help="replace OUT.json if it holds something else")


def run(args: argparse.Namespace) -> int:
    """Returns 1 if errors remain in a copy, or kept shapes out of it."""
    from d2_ddp_guard.runtime.cores import all_cores

    with all_cores():
        return _write_copies(args)


def _write_copies(args: argparse.Namespace) -> int:
    from d2_ddp_guard.data import Table
    from d2_ddp_guard.data.geometry import BOX_FORMATS
    from d2_ddp_guard.data.readers import jsonfile
    from d2_ddp_guard.data.readers.choices import Choices
    from d2_ddp_guard.data.readers.export import Export
    from d2_ddp_guard.data.readers.paths import read_dataset
    from d2_ddp_guard.data.repair.coco import repair
    from d2_ddp_guard.data.repair.convert import convert

    is_folder = args.output.endswith(("/", os.sep))
    if not is_folder:
        refuse_to_replace(args.output, [args.path])
    if args.images and not os.path.isdir(args.images):
        raise UsageError(f"--images {args.images}: no such folder")
    fields = {"read_as": args.read_as, "class_from": args.class_from, "image_from": args.image_from}
    stated = BOX_FORMATS.get(args.box_format)
    choices = Choices(images=args.images or None, **fields)
    dataset = read_dataset(args.path, choices, seeks_images=False, knows_box_format=stated is not None)
    how: dict[str, Any] = {"stored_as": stated, "masks_from_boxes": args.masks_from_boxes}
    tables = [part for part in dataset.splits.values() if isinstance(part, Table)]
    copies = []
    for split, part in dataset.splits.items():
        if isinstance(part, Export):
            job, findings = convert(part, **how), part.account()[0]
        else:
            job, findings = repair(part, splits=tables, **how), []
        if is_folder:
            output = os.path.join(args.output, _name_inside(args.path, split, part.path if tables else None))
        else:
            stem, suffix = os.path.splitext(args.output)
            output = f"{stem}.{split}{suffix}" if split else args.output
        copies.append((output, job, job.encoded(), findings))
    for output, _, data, _ in copies:
        refuse_to_replace(output, dataset.files)
        if os.path.exists(output) and not args.force and jsonfile.read_bytes(output) != data:
            raise UsageError(f"{output} already holds something else; choose another name, or pass --force")
    for output, _, data, _ in copies:
        write_output(output, data, makes_folders=is_folder)

    say(*dataset.remarks())
    show(dataset.findings, "\n")
    statuses = [
        _tell(output, job, findings, is_the_input=not dataset.taken_for, is_scored=number > 0)
        for number, (output, job, _, findings) in enumerate(copies)
    ]
    return int(any(statuses) or bool(errors_in(dataset.findings)))


def _name_inside(path: str, split: str, coco_file: str | None) -> str:
    """Returns the name of a split's copy in an output folder. A COCO file keeps the name that it has below `path`."""
    from d2_ddp_guard.data.readers.folders import is_within

    if coco_file is None:
        return f"{split or 'annotations'}.json"
    is_below = os.path.isdir(path) and is_within(coco_file, path)
    return os.path.relpath(coco_file, path) if is_below else os.path.basename(coco_file)


def _tell(output: str, job: Any, of_the_source: Sequence[Finding], *, is_the_input: bool, is_scored: bool) -> int:
    """Prints what was written and what remains. `is_the_input` holds for the copy of a COCO file that was named."""
    from d2_ddp_guard.check import check_and_observe
    from d2_ddp_guard.data.readers.choices import Choices

    as_path = output if os.sep in output else os.path.join(".", output)
    report, _ = check_and_observe(
        [as_path],
        images=job.images,
        num_classes=None,
        cfg=None,
        decode=False,
        test_set=is_scored,
        ranks=1,
        choices=Choices(read_as="coco"),
        known_images=job.probes,
    )
    changes = [f"{count:>9,}  {change}" for change, count in job.changes.items() if count]
    if is_the_input:
        say(f"Wrote {output}, with {'these changes:' if changes else 'no changes.'}")
    else:
        size = f"{counted(report.summary['annotations'], 'object')} in {counted(report.summary['images'], 'image')}"
        folder = f", named relative to {near(job.images)}" if job.images else ""
        say(f"Wrote {output}: {size}{folder}{', with these changes:' if changes else '.'}")
    say(*changes, *(f"Left as it is: {doubt}." for doubt in job.doubts))
    findings = [*of_the_source, *(each for each in report.findings if each.severity != "note")]
    needs_a_person = any(each.severity != "note" for each in findings)
    show(findings, "\nThese faults remain, and must be corrected by hand:\n\n" if needs_a_person else "\n", "")
    return int(bool(errors_in(findings)))
