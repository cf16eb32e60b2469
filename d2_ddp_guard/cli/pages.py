"""The pages of the docs that are made from the rules."""

from d2_ddp_guard.core import Rule, all_rules


def parts_of(rule: Rule) -> list[tuple[str, str]]:
    return [("Cause", rule.cause), ("Without the guard", rule.unguarded), ("Remedy", rule.remedy)]


def reference() -> str:
    head = "# Rules\n\n`d2-guard explain RULE` prints each of these. `make docs` writes this page.\n"
    return head + "".join(
        f"\n## {rule.id}\n\nSeverity: {rule.severity}.\n\n"
        + "".join(f"- **{title}.** {text}\n" for title, text in parts_of(rule))
        for rule in all_rules().values()
    )


def stock_errors() -> str:
    causes: dict[str, list[str]] = {}
    for rule in all_rules().values():
        for message in rule.stock_errors:
            causes.setdefault(message, []).append(f"[{rule.id}](rules.md#{rule.id})")
    rows = [f"| `{message}` | {', '.join(causes[message])} |\n" for message in sorted(causes, key=str.casefold)]
    return (
        "# Stock error messages\n\n"
        "What detectron2, PyTorch and MMDetection print without the guard, and the rules that explain it. "
        "`d2-guard explain` takes a\nmessage too. `make docs` writes this page.\n\n"
        "For a run that ends with no error and an AP near 0, see [bbox-mode-mismatch](rules.md#bbox-mode-mismatch),\n"
        "[classes-differ](rules.md#classes-differ), [objects-dropped](rules.md#objects-dropped) and\n"
        "[model-mostly-unused](rules.md#model-mostly-unused). For a hang, see [rank-stalled](rules.md#rank-stalled) "
        "and\n[unused-parameters](rules.md#unused-parameters).\n\n"
        "| Message | Rules |\n|---|---|\n" + "".join(rows)
    )


PAGES = {"rules": reference, "errors": stock_errors}
