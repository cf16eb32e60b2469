"""`d2-guard explain`: the long text of a rule. docs/rules.md is made from the same source."""

import argparse
import textwrap

from d2_ddp_guard.cli.usage import UsageError
from d2_ddp_guard.core.catalogue import Rule, all_rules
from d2_ddp_guard.core.words import did_you_mean

HELP = "say what a rule means, or list the rules"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("rule", nargs="?", metavar="RULE", help="a rule id, or words from an error message")
    parser.add_argument("--markdown", action="store_true", help="print all rules as docs/rules.md has them")


def run(args: argparse.Namespace) -> int:
    rules = all_rules()
    if args.markdown:
        print(reference(), end="")
    elif args.rule is None:
        print("\n".join(f"{rule.id:26}{rule.severity}" for rule in rules.values()))
    else:
        words = args.rule.casefold()
        found = (
            [rules[words]]
            if words in rules
            else [each for each in rules.values() if words in each.unguarded.casefold()]
        )
        if not found:
            raise UsageError(
                f"there is no rule {args.rule}{did_you_mean(words, rules) or '; `d2-guard explain` lists them'}"
            )
        print("\n\n".join(_as_text(rule) for rule in found))
    return 0


def reference() -> str:
    head = "# Rules\n\n`d2-guard explain RULE` prints each of these. `make docs` writes this page.\n"
    return head + "".join(
        f"\n## {rule.id}\n\nSeverity: {rule.severity}.\n\n"
        + "".join(f"- **{title}.** {text}\n" for title, text in _parts(rule))
        for rule in all_rules().values()
    )


def _parts(rule: Rule) -> list[tuple[str, str]]:
    return [("Cause", rule.cause), ("Without the guard", rule.unguarded), ("Remedy", rule.remedy)]


def _as_text(rule: Rule) -> str:
    parts = [
        f"{title}:\n" + textwrap.fill(text, 100, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)
        for title, text in _parts(rule)
    ]
    return "\n".join([f"{rule.severity}[{rule.id}]", *parts])
