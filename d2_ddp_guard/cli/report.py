"""`d2-guard report`: what a run left in its output folder, as one page."""

import argparse
from pathlib import Path

from d2_ddp_guard.cli.usage import add_pictures_flag, refuse_unfit_for_page, say, write_output

HELP = "write a run's findings, pictures and curves as one HTML page"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output_dir", metavar="OUTPUT_DIR", help="the run's output folder, which holds guard/")
    parser.add_argument("-o", "--output", metavar="FILE.html", help="the default is OUTPUT_DIR/guard/report.html")
    add_pictures_flag(parser)
    parser.epilog = "It exits 0 once the page is written, whatever became of the run, and 2 with nothing to report."


def run(args: argparse.Namespace) -> int:
    from d2_ddp_guard.report.folder import read_folder
    from d2_ddp_guard.report.page import page_of_run

    folder = read_folder(Path(args.output_dir))
    target = str(folder.path / "guard" / "report.html") if args.output is None else args.output
    refuse_unfit_for_page(target)
    write_output(target, page_of_run(folder, [args.output_dir, *args.pictures_from]).encode())
    say(f"Wrote {target}")
    return 0
