import ast
import fcntl
import os
import struct
import sys
import termios
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from d2_ddp_guard.core import Finding, command, render, render_example, terminal
from d2_ddp_guard.core.examples import CLAUSES, PLACE_KEYS
from d2_ddp_guard.core.wrapping import rows_taken, wrap
from testing.jobs import ROOT

PROSE = "these words are here to make the line long"
SENTENCES = {
    "spare: it was skipped on all ranks, and no step has yet used its 2 parameters": {
        "module": "spare", "used": "never so far", "skipped_on": "all ranks", "parameters": 2,
    },
    "head: it was skipped on rank 1, and only some steps or ranks use its 1 parameter": {
        "module": "head", "used": "sometimes", "skipped_on": "rank 1", "parameters": 1,
    },
    "SEED: ranks 0, 1 have 3; rank 2 has 4": {"key": "SEED", "ranks 0, 1:": "3", "rank 2:": "4"},
    "image 2 of the batch: it is 8x6 and has 1,900 objects": {"image_in_batch": 2, "size": "8x6", "objects": 1900},
    "image 0, object 0: its box is [1.5]; its label is 0": {"image_id": 0, "object": 0, "bbox": [1.5], "label": 0},
    'annotation 4: its "image_id" is []': {"file_name": None, "annotation_id": 4, "stored image_id": "[]"},
    'it has many; its "hue" is 3': {"hue": 3, "objects": "many"},
}  # fmt: skip


@pytest.mark.parametrize("sentence", SENTENCES)
def test_an_example_is_a_sentence(sentence):
    assert render_example(SENTENCES[sentence]) == sentence


@given(st.sets(st.sampled_from(sorted({"unheard_of", *(key for keys in CLAUSES for key in keys)} - {"image_size"}))))
def test_no_fact_of_a_stored_example_is_lost(keys):
    example = {key: f"<{number}>" for number, key in enumerate(sorted(keys))}
    assert all(render_example(example).count(value) == 1 for value in example.values())


def keys_of_examples(tree):
    """Those written out in a statement that speaks of examples or their facts."""
    for statement in ast.walk(tree):
        if isinstance(statement, (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.Return)):
            nodes = list(ast.walk(statement))
            names = {getattr(node, part, None) for node in nodes for part in ("id", "arg", "attr")}
            for node in nodes if names & {"example", "examples", "image_example"} else ():
                if isinstance(node, ast.Dict):
                    yield from (key.value for key in node.keys if isinstance(key, ast.Constant))
                elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "image_example":
                    yield from (each.arg for each in node.keywords if each.arg)


def test_every_key_that_a_rule_gives_an_example_has_its_words():
    sources = (path.read_text() for path in (ROOT / "d2_ddp_guard").rglob("*.py") if path.parent.name != "core")
    used = {key for text in sources if "example" in text for key in keys_of_examples(ast.parse(text))}
    assert {"skipped_on", "differs_by", "objects"} <= used
    worded = {*PLACE_KEYS, *(key for keys in CLAUSES for key in keys)}
    assert not {key for key in used - worded if not key.startswith("stored ")}, "add them to core/examples.py"


@pytest.mark.parametrize(
    "whole",
    [
        "/data/a-long-name/of_a_dataset/annotations/train.json",
        '"/content/drive/My Drive/Copy of train (1).json"',
        "'my data/set one/a b.JPG'",
        'GUARD.IGNORE ("box-degenerate",)',
        "`d2-guard explain RULE`",
        '"traffic light"',
        "[412, 3, 5.5, 8]",
    ],
)
def test_a_word_a_command_or_quoted_text_is_never_broken(whole):
    for width in range(20, 100):
        text = f"{PROSE}; 3 objects in {whole} have a fault: {PROSE}"
        lines = wrap(text, width)
        assert any(whole in line for line in lines) and " ".join(lines) == text
        assert all(len(line) <= width for line in lines if whole not in line)


@pytest.mark.parametrize(
    "text",
    [
        "the model has 1 class, but 258 of the objects in roboflow-dogs/_annotations.coco.json have class ids up to 1",
        "DDP's all-reduce of gradients, in run_step (engine/train_loop.py:285), under main (/home/me/train.py:77)",
        "arguments only work with single-device/multiple-device GPU modules or CPU modules, but got device_ids [0]",
    ],
)
def test_the_prose_around_a_path_is_wrapped(text):
    assert max(map(len, wrap(text, 80, " " * 12, " " * 12))) <= 80


@given(st.text("ab/.\\ ;:,(\"'`[]").map(lambda text: f"{text} x.json {text}"), st.integers(20, 40), st.booleans())
def test_wrapping_changes_only_spaces(text, width, by_clause):
    assert " ".join(wrap(text, width, by_clause=by_clause)).split() == text.split()


def test_an_example_that_only_repeats_the_message_is_left_out():
    finding = Finding("x", "note", "nothing reads SOLVER.LR", examples=[{"key": "SOLVER.LR"}, {"key": "LR"}])
    assert render([finding]).splitlines()[1:] == ["  example:  LR"]


def test_a_wide_letter_takes_two_columns():
    assert wrap("紅細胞 粒細胞 cell", 12) == ["紅細胞", "粒細胞 cell"] and rows_taken("細" * 7, 12) == 2


def test_a_long_fix_gives_each_choice_a_line():
    finding = Finding("x", "note", "wrong", f"{PROSE}; or {PROSE}")
    assert render([finding], width=80).splitlines()[1:] == [f"  fix:      {PROSE};", f"            or {PROSE}"]


def test_a_finding_fits_the_width_but_for_what_is_copied():
    run, name = command("fix", "my set", "-o", "a; b: c", "--images", "x " * 40), "no suffix; at all " * 5 + "end"
    stack = f'  File "a.py", line 1\n    {PROSE} {PROSE}'
    long = f"{PROSE} in /data/train.json {PROSE} {PROSE}"
    finding = Finding(
        "x", "error", long, f"{long}; or run: {run}", 1, [{"file_name": name}], None, 1, [long], stack, run
    )
    too_long = [line[12:] for line in render([finding], width=80).splitlines() if len(line) > 80]
    assert too_long == [name, stack.splitlines()[1], run, run]
    assert render([finding], width=80).split() == render([finding]).split()


def on_a_terminal(monkeypatch, write):
    outer, inner = os.openpty()
    fcntl.ioctl(inner, termios.TIOCSWINSZ, struct.pack("4H", 25, 80, 0, 0))
    monkeypatch.setenv("NO_COLOR", "1")
    with open(inner, "w") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        write()
    shown = b""
    with open(outer, "rb", buffering=0) as screen, suppress(OSError):  # which is how a terminal ends
        while more := screen.read(4096):
            shown += more
    return shown.decode()


def test_only_a_terminal_gets_wrapped_lines(monkeypatch, capsys):
    def write():
        terminal.say(PROSE * 3)
        terminal.show([Finding("x", "note", PROSE * 3)])

    assert max(map(len, on_a_terminal(monkeypatch, write).splitlines())) <= 80
    write()
    assert capsys.readouterr().err == f"d2-guard: {PROSE * 3}\n\nnote[x]: {PROSE * 3}\n"


def test_the_cause_and_its_fix_fit_the_screen_however_much_is_wrapped(monkeypatch):
    long = f"{PROSE} " * 3
    error = Finding(
        "x", "error", long, f"{long}mend it", 1, [{"because": long}] * 5, 1, 2, [long] * 9, f"{long}\n" * 30
    )
    shown = on_a_terminal(monkeypatch, lambda: terminal.show_within([error, error], 23))
    assert 15 < rows_taken(shown.strip(), 80) <= 23 and "error[x]" in shown and shown.split()[-2:] == ["mend", "it"]
