"""Findings as the page shows them: each once, the worst first, and not without end."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from d2_ddp_guard.core import SEVERITIES, Finding, Rule, all_rules, counted, listed, printable, render_example
from d2_ddp_guard.report.figures import Figure

_MOST_OF_A_RULE, _MOST_LINES, _MOST_STACK_LINES, _LONGEST_LINE, _LONGEST_ADVICE = 5, 20, 80, 500, 4000


@dataclass
class Card:
    finding: Finding
    message: str
    where: str
    evidence: list[str]
    examples: list[str]
    stack: list[str]
    fix: str
    replay: str
    rule: Rule | None
    figures: list[Figure] = field(default_factory=list)

    @property
    def letters(self) -> int:
        return sum(map(len, [self.message, self.fix, self.replay, *self.evidence, *self.examples, *self.stack]))


@dataclass
class Cards:
    shown: list[Card]
    tally: str
    left_out: str


def identity(finding: Finding) -> tuple[object, ...]:
    """What stays the same when ranks log one stop, or a recurring fault is logged again with a new total."""
    iteration = finding.iteration if finding.severity == "error" else None
    return finding.rule, finding.severity, finding.message, finding.rank, iteration


def cards_of(findings: Iterable[Finding], *, most: int, letters: int) -> Cards:
    """Of findings with one identity, the last is shown."""
    distinct = list({identity(finding): finding for finding in findings}.values())
    distinct.sort(key=lambda finding: SEVERITIES.index(finding.severity))
    cards: list[Card] = []
    shown, hidden = Counter[tuple[str, str]](), Counter[str]()
    for finding in distinct:
        kind = finding.rule, finding.severity
        if len(cards) < most and letters > 0 and shown[kind] < _MOST_OF_A_RULE:
            shown[kind] += 1
            cards.append(_card(finding))
            letters -= cards[-1].letters
        else:
            hidden[clipped(finding.rule, 60)] += 1
    severities = Counter(finding.severity for finding in distinct)
    return Cards(
        cards,
        tally=", ".join(counted(severities[each], each) for each in SEVERITIES if severities[each]),
        left_out=listed([f"{count:,} of {rule}" for rule, count in hidden.most_common()], 10),
    )


def clipped(text: str, most: int = _LONGEST_LINE) -> str:
    """Without its middle: a path says most at its end."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"


def _card(finding: Finding) -> Card:
    place = {"rank": finding.rank, "iteration": finding.iteration}
    return Card(
        finding=finding,
        message=clipped(finding.message, 2 * _LONGEST_LINE),
        where=", ".join(f"{name} {value}" for name, value in place.items() if value is not None),
        evidence=_lines(finding.evidence, _MOST_LINES),
        examples=_lines([printable(render_example(each)) for each in finding.examples], _MOST_LINES),
        stack=[clipped(line) for line in finding.stack.splitlines()[-_MOST_STACK_LINES:]],
        fix=clipped(finding.fix, _LONGEST_ADVICE),
        replay=clipped(finding.replay, _LONGEST_ADVICE),
        rule=all_rules().get(finding.rule),
    )


def _lines(lines: Sequence[str], most: int) -> list[str]:
    rest = [f"and {len(lines) - most:,} more"] if len(lines) > most else []
    return [*map(clipped, lines[:most]), *rest]
