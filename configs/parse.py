"""Fills a dataclass from a preset or a YAML file, and then from flags."""

import argparse
import dataclasses
import importlib.resources
import inspect
import itertools
import typing
from collections.abc import Sequence
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any, NoReturn

import jsonargparse
import yaml

FORMAT_VERSION = 1


class _Parser(jsonargparse.ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise ValueError(message)


class _TextLoader(yaml.BaseLoader):
    """Reads each value as text, like a flag's, so that `no` and `007` can be prompts."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise ValueError(f"the key {repeated[0]} is given more than once")
        return super().construct_mapping(node, deep)


def parse[T](
    settings: type[T], command: str, arguments: Sequence[str] | None = None, positional: str = ""
) -> T:
    """The presets are the files in this package's folder `command`. Bad input is a ValueError.

    The field `positional` takes the arguments that follow no flag, wherever they stand.
    """
    folder = importlib.resources.files("configs") / command
    presets = {file.name.removesuffix(".yaml"): file for file in folder.iterdir()}
    names = ", ".join(sorted(presets))

    # The file is found first and read first, so that a flag wins wherever it stands.
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    finder.add_argument("--config")
    hints = typing.get_type_hints(settings)
    repeatable = [key for key, kind in hints.items() if tuple[str, ...] in typing.get_args(kind)]
    sections = [key for key, kind in hints.items() if dataclasses.is_dataclass(kind)]
    for key in *repeatable, *sections:
        finder.add_argument(f"--{key}", action="append")
    try:
        found, flags = finder.parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise ValueError(error) from None
    _check_sections({key: getattr(found, key) or {} for key in sections}, hints)

    summary = (inspect.getdoc(settings) or "").partition("\n")[0]
    parser = _Parser(prog=command, description=summary, allow_abbrev=False)
    parser.add_argument("--config", help=f"A YAML file, or a preset: {names}.")
    parser.add_class_arguments(settings, as_group=False, skip={positional})
    if positional:
        flags, plain = _without_positionals(flags)
        parser.usage = f"%(prog)s [options] {positional.upper()}..."

    values = None
    if found.config is not None:
        file: Traversable = presets.get(found.config.lower(), Path(found.config).expanduser())
        if not file.is_file():
            raise ValueError(f"--config {found.config!r} is no file, and no preset: {names}")
        try:
            texts = _read(file)
            _check_sections({key: texts.get(key, {}) for key in sections}, hints)
            values = parser.parse_object(texts)
        except (ValueError, yaml.YAMLError) as error:
            raise ValueError(f"{found.config}: {error}") from None
    values = parser.parse_args(_with_switches_on(flags, hints), namespace=values)
    del values["config"]
    repeated = {key: tuple(given) for key in repeatable if (given := getattr(found, key))}
    nested = {key: hints[key](**values[key].as_dict()) for key in sections}
    return settings(
        **values.as_dict() | nested | repeated | ({positional: plain} if positional else {})
    )


def dump(values: dict[str, Any]) -> str:
    """The text of a file that `parse` reads back."""
    return yaml.safe_dump({"version": FORMAT_VERSION, **values}, sort_keys=False)


def _read(file: Traversable) -> dict[str, Any]:
    values = yaml.load(file.read_bytes(), _TextLoader)
    if not isinstance(values, dict):
        raise ValueError("the file must hold lines of `key: value`")
    if (version := values.pop("version", str(FORMAT_VERSION))) != str(FORMAT_VERSION):
        raise ValueError(f"it has version {version}, but this release reads {FORMAT_VERSION}")
    return values


def _check_sections(values: dict[str, Any], hints: dict[str, Any]) -> None:
    """jsonargparse would take a section's plain value for the name of another file."""
    for key, value in values.items():
        if not isinstance(value, dict):
            names = ", ".join(f"{key}.{field.name}" for field in dataclasses.fields(hints[key]))
            raise ValueError(f"{key} is a section; give {names}")


def _without_positionals(arguments: Sequence[str]) -> tuple[list[str], tuple[str, ...]]:
    """Every flag but --help has a value. All that follows `--` is positional."""
    flags: list[str] = []
    plain: list[str] = []
    rest = iter(arguments)
    for argument in rest:
        if argument == "--":
            plain += rest
        elif argument.startswith("-"):
            flags += [argument, *itertools.islice(rest, "=" not in argument)]
        else:
            plain.append(argument)
    return flags, tuple(plain)


def _with_switches_on(flags: Sequence[str], hints: dict[str, Any]) -> list[str]:
    """`--explain` alone means `--explain true`."""
    switches = {f"--{key}" for key, kind in hints.items() if kind is bool}
    for key, section in hints.items():
        if dataclasses.is_dataclass(section):
            switches |= {f"--{key}.{f.name}" for f in dataclasses.fields(section) if f.type is bool}
    return [
        f"{flag}=true" if flag in switches and following.startswith("--") else flag
        for flag, following in itertools.pairwise([*flags, "--"])
    ]
