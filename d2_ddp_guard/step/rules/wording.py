"""The rules speak of detectron2. This puts a finding into the terms of another framework."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from d2_ddp_guard.core.finding import Finding


@dataclass(frozen=True)
class Wording:
    words: Mapping[str, str] = field(default_factory=dict)
    """Phrases to replace, in this order, in the text and in the keys of examples."""
    fixes: Mapping[str, str] = field(default_factory=dict)
    """By rule id, advice to give in place of the rule's own."""

    def __call__(self, finding: Finding) -> Finding:
        return replace(
            finding,
            message=self._say(finding.message),
            fix=self.fixes.get(finding.rule) or self._say(finding.fix),
            evidence=[self._say(line) for line in finding.evidence],
            examples=[{self._say(key): value for key, value in each.items()} for each in finding.examples],
        )

    def _say(self, text: str) -> str:
        for phrase, ours in self.words.items():
            text = text.replace(phrase, ours)
        return text


IN_KEYWORDS = Wording(
    {
        "GUARD.ON_BAD_SAMPLE drop": 'on_bad_sample="drop"',
        "GUARD.ON_BAD_STEP skip": 'on_bad_step="skip"',
        'GUARD.ON_BAD_STEP to "skip"': 'on_bad_step="skip"',
        'GUARD.IGNORE ("unused-parameters",)': 'ignore=["unused-parameters"]',
        "GUARD.DDP.FIND_UNUSED": "find_unused",
        "FIND_UNUSED auto": 'find_unused="auto"',
        "GUARD.WATCHDOG.REPORT_AFTER and ABORT_AFTER": "report_after and abort_after",
        "an OUTPUT_DIR": "an output folder",
        "mapper or transform": "transform",
        "the mapper": "the dataset",
    }
)
"""For any trainer whose settings are keyword arguments, and that has no mapper."""
