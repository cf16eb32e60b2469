"""`d2-guard check`: will this data train and score?"""

import argparse
import contextlib
import json
import sys
from typing import Any

from d2_ddp_guard.cli.usage import (
    add_coco_flag,
    add_import_flag,
    import_code,
    positive,
    refuse_unfit_for_page,
    write_output,
)
from d2_ddp_guard.core import UsageError, has_colour, hint_if_missing, printable, render, tally

HELP = "check a dataset, alone or under a config"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words",
        nargs="*",
        metavar="PATH | KEY VALUE",
        help="a COCO, LVIS or panoptic file, a Pascal VOC folder or a registered name; then any config overrides",
    )
    parser.add_argument(
        "--images", nargs="?", const=True, metavar="DIR", help="probe the image files; DIR is their folder"
    )
    parser.add_argument("--decode", action="store_true", help="decode every image in full")
    parser.add_argument("--num-classes", type=positive, metavar="N", help="the model's class count")
    parser.add_argument("--test-set", action="store_true", help="also check PATH as COCO evaluation would read it")
    parser.add_argument(
        "--config-file", metavar="CFG", help="answer for this model; with no PATH, for its own datasets"
    )
    parser.add_argument("--num-gpus", type=positive, default=1, metavar="N", help="how many ranks will train, in all")
    add_coco_flag(parser)
    add_import_flag(parser)
    parser.add_argument("--format", choices=("text", "json"), default="text")
    parser.add_argument("--report", metavar="FILE.html", help="also write a page with the findings and pictures")
    parser.add_argument("--strict", action="store_true", help="exit 1 on a warning too")


def run(args: argparse.Namespace) -> int:
    if args.report is not None:
        inputs = [*args.words[:1], args.config_file or "", *args.imports, *(path for _, path, _ in args.coco)]
        refuse_unfit_for_page(args.report, inputs)
    with contextlib.redirect_stdout(sys.stderr):  # the user's code and pycocotools print
        report, observed = _check(args)
    if args.format == "json":
        print(json.dumps(report.to_json(), allow_nan=False))
    else:
        print(render_report(report))
    if args.report is not None:
        _write_page(args.report, report, observed)
    failing = ("error", "warning") if args.strict else ("error",)
    return int(any(finding.severity in failing for finding in report.findings))


def render_report(report: Any) -> str:
    from d2_ddp_guard.data.checks import counts_in_words

    verdict = tally(report.findings)
    lines = [*counts_in_words(report.summary), "Not checked:", *(f"  {each}" for each in report.not_checked)]
    lines.append(f"Found {verdict}; `d2-guard explain RULE` says more." if verdict else "Found no fault.")
    findings = render(report.findings, colour=has_colour(sys.stdout))
    return "\n\n".join(filter(None, [findings, "\n".join(map(printable, lines))]))


def _write_page(path: str, report: Any, observed: Any) -> None:
    from d2_ddp_guard.data.checks import counts_in_words
    from d2_ddp_guard.report.page import page_of_check

    summary = observed.summarise(counts_in_words(report.summary), report.not_checked)
    sys.stdout.flush()
    write_output(path, page_of_check(report.findings, summary).encode())
    print(printable(f"Wrote {path}"), file=sys.stderr)


def _check(args: argparse.Namespace) -> tuple[Any, Any]:
    from d2_ddp_guard.check import check_and_observe
    from d2_ddp_guard.data import Head

    has_path = len(args.words) % 2 == 1
    source, overrides = (args.words[0], args.words[1:]) if has_path else (None, args.words)
    if not args.config_file and (overrides or not has_path):
        raise UsageError("give one PATH, or --config-file; overrides need --config-file")
    modules = [import_code(name) for name in args.imports]
    cfg = None
    if args.config_file or args.coco:
        with hint_if_missing("--config-file" if args.config_file else "--coco"):
            from d2_ddp_guard.integrations.d2.script import yacs_script
        yacs_script.register_datasets(args.coco)
        cfg = yacs_script.load_config(args.config_file, overrides, modules) if args.config_file else None
    head = args.num_classes and Head(args.num_classes, "--num-classes (NUM_CLASSES in your config)")
    options = {"decode": args.decode, "test_set": args.test_set, "ranks": args.num_gpus}
    return check_and_observe(source, images=args.images, num_classes=head, cfg=cfg, **options)
