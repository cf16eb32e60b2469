"""One way to write a training script: a planted fault, or something ordinary."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Edit = Callable[[Any], Any]
"""Changes its argument in place."""

STEPS, RANKS = 12, 2
MID_RUN = 4
"""The iteration of a mid-run fault. A checkpoint follows it."""


@dataclass(frozen=True)
class Case:
    name: str
    rules: str = ""
    """The rules that are the cause of this fault, with spaces between them. A healthy case has none."""
    culprit: str = ""
    """A pattern for the faulty field, key, file or module. A stock message that matches it names the cause."""
    train: Edit | None = None
    """Of the training set's COCO content."""
    test: Edit | None = None
    files: Callable[[Path], Any] | None = None
    """Of the folder that holds train/ and test/, once both are written."""
    records: Edit | None = None
    """With one, the training set is hand-built records, in place of a registered COCO file."""
    test_records: Edit | None = None
    config: Mapping[str, Any] = field(default_factory=dict)
    configure: Edit | None = None
    """Of the config, in Python, once the datasets are registered."""
    before: Edit | None = None
    """Of each record, in a custom mapper."""
    after: Callable[[Any, int], Any] | None = None
    """Of each sample, in a custom mapper, which also passes how often it was called."""
    methods: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """Class methods of the trainer."""
    built: Edit | None = None
    """Of the trainer, before training."""
    each_step: Edit | None = None
    """Of the trainer, before each step."""
    afterwards: Edit | None = None
    """The rest of the script, once `train()` has returned."""
    guard: Mapping[str, Any] = field(default_factory=dict)
    stand_in: str = ""
    """What takes the place of a cause that a CPU machine does not have."""
    limit: str = ""
    """Why the guard may miss this. It excuses a miss, and never changes an outcome."""

    @property
    def is_healthy(self) -> bool:
        return not self.rules
