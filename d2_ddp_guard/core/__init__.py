"""Findings, rules, settings and policy. Standard library only.

Other packages import these names from here.
"""

from d2_ddp_guard.core.catalogue import Rule, all_rules, tags_of
from d2_ddp_guard.core.error import GuardError, UsageError, hint_if_missing
from d2_ddp_guard.core.examples import render_example
from d2_ddp_guard.core.files import write_atomically
from d2_ddp_guard.core.finding import MAX_EXAMPLES, SCHEMA, SEVERITIES, Finding, Tag, errors_in, plain, worst_first
from d2_ddp_guard.core.reporter import Reporter
from d2_ddp_guard.core.settings import Settings, SettingsError, flatten
from d2_ddp_guard.core.stacks import format_error, format_frames
from d2_ddp_guard.core.terminal import headline, lines_for, place_of, printable, render, render_for, tally
from d2_ddp_guard.core.unchecked import NOT_CHECKED, NotChecked, check_broke, guard_broke, not_checked, say_unguarded
from d2_ddp_guard.core.vocabulary import PLAIN_LOOP, YACS, Vocabulary
from d2_ddp_guard.core.words import command, counted, did_you_mean, first_line, listed, near, rank_ranges, ranks_named
from d2_ddp_guard.core.wrapping import width_of, wrap
