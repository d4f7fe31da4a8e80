"""Reads `--config`: a YAML file whose keys are a command's options, without their dashes."""

import json
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

from warmturn.errors import SetupError

MOST_BYTES = 1 << 20
_NULL = "tag:yaml.org,2002:null"


def read_config_file(path: Path, parameters: list[Any]) -> dict[str, str | list[str]]:
    """Returns the values by the names of those Typer `parameters`.

    Each value is the text that the command line would have. YAML's own types are not used, since
    they would turn the key `012345` into 5349, and the name `no` into false.
    """
    # The arguments come last, so that `model` is the argument and not vLLM's `--model`.
    ordered = sorted(parameters, key=lambda each: each.param_type_name == "argument")
    known = {option.lstrip("-"): each for each in ordered for option in each.opts}
    known = {key.replace("_", "-"): each for key, each in known.items() if key != "config"}
    values: dict[str, str | list[str]] = {}
    for key_node, node in _entries(path):
        place = f"{path}, line {key_node.start_mark.line + 1}"
        key = str(key_node.value).replace("_", "-").lstrip("-")
        if key not in known:
            close = get_close_matches(key, known, 1)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise SetupError(f"{place}: {key[:100]!r} is not an option{hint}")
        parameter = known[key]
        if parameter.name in values:
            raise SetupError(f"{place}: {key} is given twice")
        if node.tag == _NULL and not node.value and key.endswith(("-key", "tenant-header")):
            # A template that lost its secret must not leave the server open.
            raise SetupError(f"{place}: {key} is empty")
        if node.tag != _NULL:
            values[parameter.name] = _value(node, parameter, f"{place}: {key}")
    return values


def _entries(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MOST_BYTES + 1)
        if len(data) > MOST_BYTES:
            raise SetupError(f"--config {path} is too large; the limit is {MOST_BYTES:,} bytes")
        root = yaml.compose(data, _Loader)
    except OSError as error:
        raise SetupError(f"cannot read --config {path}: {error.strerror}") from error
    except yaml.MarkedYAMLError as error:  # Its own text quotes the line, which may hold a key.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise SetupError(f"{path}, line {line}: this is not YAML: {cause}") from error
    except yaml.reader.ReaderError as error:
        raise SetupError(f"{path} is not text in UTF-8: {error.reason}") from error
    except RecursionError as error:
        raise SetupError(f"{path} is nested too deeply") from error
    if root is None or root.tag == _NULL:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise SetupError(f"{path} must have lines such as `port: 8000`")
    return list(root.value)


class _Loader(yaml.SafeLoader):
    """Refuses aliases, with which a small file can stand for gigabytes of JSON."""

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        if self.check_event(yaml.AliasEvent):
            problem = "a value that begins with * must be in quotes"
            raise yaml.MarkedYAMLError(None, None, problem, self.get_mark())
        return super().compose_node(parent, index)


def _value(node: yaml.Node, parameter: Any, place: str) -> str | list[str]:
    """A mapping becomes JSON, for options such as `--speculative-config`."""
    takes_list = parameter.multiple or parameter.nargs == -1
    if isinstance(node, yaml.MappingNode) and parameter.name.endswith("_config"):
        try:
            return json.dumps(yaml.SafeLoader("").construct_document(node))
        except (yaml.YAMLError, TypeError, ValueError) as error:
            raise SetupError(f"{place} cannot be written as JSON") from error
    items = node.value if takes_list and isinstance(node, yaml.SequenceNode) else [node]
    if not all(isinstance(each, yaml.ScalarNode) for each in items):
        raise SetupError(f"{place} takes {'a list of values' if takes_list else 'one value'}")
    return [each.value for each in items] if takes_list else str(node.value)
