"""Fills a dataclass from a preset or a YAML file, and then from flags."""

import argparse
import collections
import dataclasses
import importlib.resources
import inspect
import re
import sys
import typing
from collections.abc import Mapping, Sequence
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

import jsonargparse
import yaml

FORMAT_VERSION = 1
_FLAG = re.compile(r"--[A-Za-z][\w.]*(=|$)")
_NULLS = "", "~", "null"


class _TextLoader(yaml.BaseLoader):
    """Reads each value as text, like a flag's, so that `no` and `007` can be prompts.

    A key whose value is an unquoted null is left out, and so keeps its default.
    """

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise ValueError(f"the key {repeated[0]} is given more than once")
        node.value = [(k, v) for k, v in node.value if not _is_null(v)]
        return super().construct_mapping(node, deep)


def _is_null(node: yaml.Node) -> bool:
    is_plain = isinstance(node, yaml.ScalarNode) and not node.style and node.tag.endswith(":str")
    return is_plain and node.value.lower() in _NULLS


def parse[T](
    settings: type[T],
    command: str,
    arguments: Sequence[str] | None = None,
    positional: str = "",
    defaults: Sequence[Mapping[str, Any] | Path] = (),
) -> T:
    """Returns the settings. Bad input is a ValueError.

    The presets are the files in this package's folder `command`. Flags win over `--config`, and
    that over `defaults`. Those are values or config files, of which the later win.

    The field `positional` takes the arguments that follow no flag, wherever they stand.
    """
    folder = importlib.resources.files("configs") / command
    presets = {file.name.removesuffix(".yaml"): file for file in folder.iterdir()}
    names = ", ".join(sorted(presets))
    hints = typing.get_type_hints(settings)
    sections: dict[str, Any] = {
        key: kind for key, kind in hints.items() if dataclasses.is_dataclass(kind)
    }
    # Lists of texts bypass jsonargparse, which would read a text such as "[INST]" as YAML.
    lists = [key for key, kind in hints.items() if tuple[str, ...] in typing.get_args(kind)]

    summary = (inspect.getdoc(settings) or "").partition("\n")[0]
    parser = jsonargparse.ArgumentParser(
        prog=command, description=summary, allow_abbrev=False, exit_on_error=False
    )
    parser.add_argument("--config", help=f"A YAML file, or a preset: {names}.")
    parser.add_class_arguments(settings, as_group=False, skip={positional})
    if positional:
        parser.usage = f"%(prog)s [options] {positional.upper()}..."

    flags, plain = _flags(sys.argv[1:] if arguments is None else arguments, parser)
    _check_sections({key: values for key, values in flags.items() if key in sections}, sections)
    if repeated := [key for key, values in flags.items() if values[1:] and key not in lists]:
        raise ValueError(f"--{repeated[0]} is given more than once, and takes one value")
    layers: list[tuple[object, Mapping[str, Any] | Traversable]] = [(x, x) for x in defaults]
    for name in flags.pop("config", []):
        file: Traversable = presets.get(name.lower(), Path(name).expanduser())
        if not file.is_file():
            raise ValueError(f"--config {name!r} is no file, and no preset: {names}")
        layers.append((name, file))
    stored = None
    texts: dict[str, Any] = {}
    for label, layer in layers:
        try:
            values = dict(layer) if isinstance(layer, Mapping) else read(layer)
            _check_sections({key: values.get(key, {}) for key in sections}, sections)
            texts |= {key: values.pop(key) for key in lists if key in values}
            stored = parser.parse_object(values, stored)
        except (ValueError, argparse.ArgumentError, yaml.YAMLError) as error:
            raise ValueError(f"{label}: {error}") from None
    texts |= {key: flags.pop(key) for key in lists if key in flags}
    given = [f"--{key}={value}" for key, values in flags.items() for value in values]
    made = parser.instantiate(_parsed(parser, given + ([] if positional else plain), stored))
    parsed = {key: made[key] for key in hints if key != positional}
    parsed |= {key: tuple(v) if isinstance(v, list) else v for key, v in texts.items()}
    return settings(**parsed, **({positional: tuple(plain)} if positional else {}))


def several(values: str | tuple[str, ...]) -> tuple[str, ...]:
    """Returns the values of a field whose flag may be repeated. A file may give just one."""
    return (values,) if isinstance(values, str) else values


def dump(values: dict[str, Any]) -> str:
    """Returns the text of a file that `parse` reads back."""
    return yaml.safe_dump({"version": FORMAT_VERSION, **values}, sort_keys=False)


def read(file: Traversable) -> dict[str, Any]:
    """Returns a config file's values, as text."""
    values = yaml.load(file.read_bytes(), _TextLoader)
    if not isinstance(values, dict):
        raise ValueError("the file must hold lines of `key: value`")
    if (version := values.pop("version", str(FORMAT_VERSION))) != str(FORMAT_VERSION):
        raise ValueError(f"it has version {version}, but this release reads {FORMAT_VERSION}")
    return values


def _check_sections(values: dict[str, Any], hints: dict[str, Any]) -> None:
    """Refuses a plain value for a section, which jsonargparse would take for a file's name."""
    for key, value in values.items():
        if not isinstance(value, dict):
            names = ", ".join(f"{key}.{field.name}" for field in dataclasses.fields(hints[key]))
            raise ValueError(f"{key} is a section; give {names}")


def _flags(
    arguments: Sequence[str], parser: jsonargparse.ArgumentParser
) -> tuple[dict[str, list[str]], list[str]]:
    """Returns the values of each flag, and the arguments that follow none, or follow `--`.

    jsonargparse alone would refuse a value that starts with a dash, and a switch with no value.
    """
    flags = collections.defaultdict(list)
    plain: list[str] = []
    rest = collections.deque(arguments)
    while rest and (argument := rest.popleft()) != "--":
        key, equals, value = argument[2:].partition("=")
        if argument in ("-h", "--help"):
            _parsed(parser, [argument])  # It prints the help, and exits.
        elif not argument.startswith("--"):
            plain.append(argument)
        elif equals or (rest and not _FLAG.match(rest[0])):
            flags[key].append(value if equals else rest.popleft())
        elif isinstance(parser.get_defaults().get(key), bool):
            flags[key].append("true")
        else:
            _parsed(parser, [argument])  # It says that the flag is unknown, or lacks its value.
    return dict(flags), [*plain, *rest]


def _parsed(
    parser: jsonargparse.ArgumentParser,
    arguments: list[str],
    stored: jsonargparse.Namespace | None = None,
) -> jsonargparse.Namespace:
    try:
        return parser.parse_args(arguments, namespace=stored)
    except argparse.ArgumentError as error:
        raise ValueError(str(error)) from None
