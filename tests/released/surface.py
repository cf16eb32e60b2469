"""Describes the public interface as JSON. `python -m tests.released.surface [mm]` prints it."""

import argparse
import inspect
import io
import json
import pkgutil
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout, suppress
from importlib import import_module
from unittest.mock import patch

import d2_ddp_guard
from d2_ddp_guard.cli.main import main

CALLABLES = {
    "d2_ddp_guard": """
        add_guard_config check_dataset launch
        Finding Finding.to_json Finding.from_json GroundTruth GroundTruth.only GuardError
        Guard Guard.steps Guard.after_backward Guard.before_saving Guard.close
        GuardedDDP GuardedDDP.adopt GuardedDDP.forward GuardedDDP.register_comm_hook GuardedDDP.join_hook
        GuardHook GuardHook.before_train GuardedMapper GuardedMapper.__call__
        GuardedTrainer GuardedTrainer.resume_or_load
    """,
    "d2_ddp_guard.cli.main": "main",
    "d2_ddp_guard.cli.train": "main",
    "d2_ddp_guard.core.catalogue": "Rule Rule.finding",
    "d2_ddp_guard.core.log": "read",
    "d2_ddp_guard.data.fault": "dataset_check fault_in",
}
MM_CALLABLES = {"d2_ddp_guard.mm": "GuardHook GuardHook.before_run MMGuardedDDP"}
SETTINGS = "enabled ignore warn stop on_bad_sample on_bad_step find_unused report_after abort_after"


def signatures(callables):
    paths = [f"{module}:{name}" for module, names in callables.items() for name in names.split()]
    return {path: signature(pkgutil.resolve_name(path)) for path in paths}


def signature(function):
    described = {"positional": [], "keyword": {}, "variadic": []}
    for name, each in inspect.signature(function).parameters.items():
        default = "required" if each.default is each.empty else repr(each.default)
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            described["variadic"].append("*" if each.kind is each.VAR_POSITIONAL else "**")
            continue
        if each.kind is not each.KEYWORD_ONLY:
            described["positional"].append([name, default])
        if each.kind is not each.POSITIONAL_ONLY:
            described["keyword"][name] = default
    return described


def parser_of(*words):
    with patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help, suppress(SystemExit):
        main([*words, "--help"])
    return print_help.call_args.args[0]


def commands():
    (names,) = [action.choices for action in parser_of()._actions if action.nargs == argparse.PARSER]
    return {name: command(parser_of(name)) for name in names}


def command(parser):
    described = {"positional": [], "flags": {}}
    for action in parser._actions:
        argument = {
            "action": type(action).__name__,
            "nargs": action.nargs,
            "const": action.const,
            "default": action.default,
            "choices": list(action.choices or ()),
            # Whether argparse calls the other kinds required depends on the version of Python.
            "required": action.required and action.nargs not in ("*", argparse.REMAINDER),
        }
        described["flags"] |= dict.fromkeys(action.option_strings, argument)
        if not action.option_strings:
            described["positional"].append(argument)
    return described


def rules():
    with redirect_stdout(io.StringIO()) as listing:
        main(["explain"])
    return dict(line.split()[:2] for line in listing.getvalue().splitlines())


def settings():
    with d2_ddp_guard.Guard() as guard:
        return {name: repr(getattr(guard.settings, name)) for name in SETTINGS.split()}


def config_keys():
    from detectron2.config import CfgNode

    def leaves(node, prefix):
        for key, value in node.items():
            yield from leaves(value, f"{prefix}{key}.") if isinstance(value, Mapping) else [(prefix + key, repr(value))]

    cfg = CfgNode()
    d2_ddp_guard.add_guard_config(cfg)
    return dict(leaves(cfg, ""))


def attributes():
    """Of the values that users are handed."""
    import torch

    model = torch.nn.Linear(1, 1)
    with d2_ddp_guard.Guard(model) as guard:
        for batch in guard.steps([torch.ones(1, 1)]):
            loss = model(batch).sum()
            loss.backward()
            guard.after_backward(loss)
    report = d2_ddp_guard.check_dataset([{"file_name": "1.png", "width": 9, "height": 9, "annotations": []}])
    finding = d2_ddp_guard.Finding("rank-failed", "error", "it failed")
    holders = {
        "Guard": (guard, "settings images truths counts history scaler skipping findings"),
        "Guard.counts": (guard.counts, "skipped_steps dropped_objects replaced_images"),
        "Guard.history": (guard.history, "steps first_loss first_weight_norm"),
        "Guard.history.steps[0]": (guard.history.steps[0], "iteration losses gradient_norm learning_rate skipped"),
        "check_dataset()": (report, "findings summary not_checked to_json"),
        "Finding": (finding, "rule severity message fix count examples rank iteration evidence stack replay"),
        "GroundTruth": (
            d2_ddp_guard.GroundTruth(torch.ones(1, 4).numpy()),
            "boxes labels box_format image_size file_name image_id ignored image corners",
        ),
        "GuardError": (d2_ddp_guard.GuardError([finding]), "findings"),
        "GuardHook": (d2_ddp_guard.GuardHook(), "guard trainer"),
        "GuardedMapper": (d2_ddp_guard.GuardedMapper(dict), "mapper"),
    }
    found = {what: [name for name in names.split() if hasattr(each, name)] for what, (each, names) in holders.items()}
    return {**found, "check_dataset().summary": list(report.summary), "check_dataset().to_json()": [*report.to_json()]}


def mm():
    from mmengine.registry import HOOKS, MODEL_WRAPPERS

    mm, wrapper = (import_module(f"d2_ddp_guard.mm{name}") for name in ("", ".wrapper"))  # pickles name the latter
    assert HOOKS.get("GuardHook") is mm.GuardHook
    assert MODEL_WRAPPERS.get("GuardedDDP") is mm.MMGuardedDDP is wrapper.MMGuardedDDP
    return {"names": mm.__all__, "signatures": signatures(MM_CALLABLES)}


PARTS = {
    "names": lambda: d2_ddp_guard.__all__,
    "signatures": lambda: signatures(CALLABLES),
    "attributes": attributes,
    "commands": commands,
    "settings": settings,
    "config_keys": config_keys,
    "rules": rules,
}

if __name__ == "__main__":
    print(json.dumps(mm() if sys.argv[1:] == ["mm"] else {name: part() for name, part in PARTS.items()}, indent=1))
