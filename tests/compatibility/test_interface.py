"""What programs rely on may grow, but nothing in interface.json may go or change."""

import inspect
import json
from pathlib import Path

import typer

import distcap
from distcap.cli.app import build_app
from tests.support.job_page import choices, default, sections

SNAPSHOT = json.loads(Path(__file__).with_name("interface.json").read_text())


def parameters(name, function):
    yield name, "callable"
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        where = "by name" if parameter.kind is parameter.KEYWORD_ONLY else f"place {place}"
        value = "required" if parameter.default is parameter.empty else repr(parameter.default)
        if parameter.name != "self":
            yield f"{name}({parameter.name})", f"{where}, {value}"


def python_names():
    for name in distcap.__all__:
        value = getattr(distcap, name)
        yield from parameters(name, value) if inspect.isfunction(value) else [(name, "class")]
    yield from parameters("Job.from_file", distcap.Job.from_file)
    for name, value in vars(distcap.Activations).items():
        if isinstance(value, property) and not name.startswith("_"):
            yield f"Activations.{name}", "property"
        elif name in ("__len__", "__getitem__") or not name.startswith("_"):
            yield from parameters(f"Activations.{name}", value)


def flags():
    for name, command in typer.main.get_command(build_app()).commands.items():
        arguments = [parameter for parameter in command.params if not parameter.opts[0].startswith("-")]
        yield f"distcap {name}", f"{sum(argument.required for argument in arguments)} required"
        declared = inspect.signature(command.callback).parameters
        for option in command.params:
            if option not in arguments:
                flag = f"distcap {name} {option.opts[0]}"
                yield flag, "required" if option.required else repr(option.default)
                yield from ((f"{flag}={choice}", "allowed") for choice in choices(declared[option.name]))


def job_keys():
    for path, fields in sections():
        for name, field in fields.items():
            key = f"job {path}.{name}".replace(" .", " ")
            yield key, default(field)
            yield from ((f"{key}={choice}", "allowed") for choice in choices(field))


def interface():
    return dict([*python_names(), *flags(), *job_keys()])


def test_nothing_public_has_gone_or_changed():
    now = interface()
    assert {name: now.get(name) for name in SNAPSHOT} == SNAPSHOT


def test_what_is_new_is_in_the_snapshot():
    assert {name: value for name, value in interface().items() if name not in SNAPSHOT} == {}
