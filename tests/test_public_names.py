"""What docs/python.md calls public. A released name stays for good, so none arrives unnoticed."""

import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest
import yaml

import onetrunk
from onetrunk import recipes
from onetrunk.cli.app import app
from onetrunk.compat.trlx.training import Trained
from onetrunk.config.schema import METHODS
from onetrunk.scoring.metrics.config import METRICS
from onetrunk.scoring.server.app import server_for
from tools.fields import sections_in

PINNED = yaml.safe_load(Path(__file__).with_name("public_names.yaml").read_text())
PACKAGE = Path(onetrunk.__file__).parent
MODULES = (
    *("onetrunk", "onetrunk.extend"),
    *(f"onetrunk.recipes.{name}" for name in ("password", "rooms", "walks")),
    *(f"onetrunk.compat.{name}" for name in ("trlx", "rl4lms", "pools", "rewards")),
)


def with_parameters(name, value):
    """Callers and configs give arguments by keyword, so their names are public too."""
    if not inspect.isfunction(value):
        return name
    return f"{name}({','.join(p for p in inspect.signature(value).parameters if p != 'self')})"


def modules():
    return {
        module.__name__: [with_parameters(name, getattr(module, name)) for name in module.__all__]
        for module in map(import_module, MODULES)
    }


def classes():
    rl4lms = import_module("onetrunk.compat.rl4lms")
    return {
        kind.__name__: [
            with_parameters(name, member)
            for name, member in vars(kind).items()
            if name == "__init__" or not name.startswith("_")
        ]
        for kind in (onetrunk.Trainer, onetrunk.Callback, rl4lms.Reward, rl4lms.Metric)
    }


def keys_of(*sections):
    for section in sections:
        for key, field in section.model_fields.items():
            yield key
            yield from (f"{key}.{inner}" for inner in keys_of(*sections_in(field.annotation)))


def keys():
    sections = dict(onetrunk.Config.model_fields)
    del sections["method"]
    return {name: keys_of(*sections_in(field.annotation)) for name, field in sections.items()}


def methods():
    return {name: keys_of(method) for name, method in METHODS.items()}


def commands():
    def flags(command):
        arguments = command.assemble_argument_collection()
        return [name for one in arguments if one.show for name in one.names if name[:2] == "--"]

    return {name: flags(app[name]) for name in app if not name.startswith("-")}


def others():
    source = "".join(file.read_text("utf-8") for file in PACKAGE.rglob("*.py"))
    routes = server_for(list, [], None, 1).config.app.routes
    return {
        "routes": [f"{method}{route.path}" for route in routes for method in route.methods],
        "variables": re.findall(r"ONETRUNK_[A-Z_]+", source),
        "recipes": recipes.names(),
        "metrics": METRICS,
    }


@pytest.mark.parametrize("found", [modules, classes, keys, methods, commands, others])
def test_the_public_names_are_those_that_are_pinned(found):
    pinned = {group: set(names.split()) for group, names in PINNED[found.__name__].items()}
    assert {group: set(names) for group, names in found().items()} == pinned


@pytest.mark.parametrize(
    ("kind", "members"),
    [
        (onetrunk.Run, "dir metrics"),
        (onetrunk.Running, "dir config model tokenizer step steps stop"),
        (onetrunk.Rollouts, "rows completions completion_ids finished logprobs mask"),
        (onetrunk.Scores, "total per_token by_name scored"),
        (onetrunk.Evaluation, "metrics samples"),
        (Trained, "model tokenizer config generate generate_eval save_pretrained run"),
    ],
)
def test_what_is_handed_out_has_the_members_that_the_manual_names(kind, members):
    assert set(members.split()) <= {*dir(kind), *kind.__annotations__}


def test_a_trainer_has_no_attribute_that_the_manual_does_not_name(make_trainer):
    names = {name for name in vars(make_trainer()) if not name.startswith("_")}
    assert names == {"config", "device", "rank", "processes"}
