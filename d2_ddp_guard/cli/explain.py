"""`d2-guard explain`: the long text of a rule."""

import argparse
import re
import textwrap

from d2_ddp_guard.cli.pages import PAGES, parts_of
from d2_ddp_guard.cli.usage import UsageError
from d2_ddp_guard.core import Rule, all_rules, did_you_mean

HELP = "say what a rule means, or list the rules"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("rule", nargs="?", metavar="RULE", help="a rule id, or words from an error message")
    parser.add_argument("--markdown", nargs="?", const="rules", choices=PAGES, help="print that page of the docs")


def run(args: argparse.Namespace) -> int:
    rules = all_rules()
    if args.markdown:
        print(PAGES[args.markdown](), end="")
    elif args.rule is None:
        print("\n".join(f"{rule.id:26}{rule.severity}" for rule in rules.values()))
    else:
        words = args.rule.casefold()
        found = [rules[words]] if words in rules else [each for each in rules.values() if _is_about(each, words)]
        if not found:
            raise UsageError(
                f"there is no rule {args.rule}{did_you_mean(words, rules) or '; `d2-guard explain` lists them'}"
            )
        print("\n\n".join(_as_text(rule) for rule in found))
    return 0


def _is_about(rule: Rule, words: str) -> bool:
    """`words` are part of the rule's stock error, or a pasted message with other numbers and names in it."""
    patterns = (re.sub(r"\d+|\\\.\\\.\\\.", ".*", re.escape(each.casefold())) for each in rule.stock_errors)
    return words in rule.unguarded.casefold() or any(re.search(pattern, words) for pattern in patterns)


def _as_text(rule: Rule) -> str:
    parts = [
        f"{title}:\n" + textwrap.fill(text, 100, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)
        for title, text in parts_of(rule)
    ]
    return "\n".join([f"{rule.severity}[{rule.id}]", *parts])
