"""Files and names that people type."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import yaml
from charset_normalizer import from_bytes

from neurofed_common.errors import NeuroFedError

MAX_YAML_BYTES = 64 * 1024
MAX_YAML_ALIASES = 16  # aliases multiply: a few dozen can expand to gigabytes
MAX_YAML_DEPTH = 16  # the scanner's time grows with the square of the depth
MAX_YAML_VALUES = 50_000  # with aliases written out


def read_text(path: Path, max_bytes: int) -> str:
    """The text of a file as an editor or a spreadsheet saved it."""
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise NeuroFedError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None
    if len(content) > max_bytes:
        raise NeuroFedError(f"{path} is larger than the limit of {max_bytes:,} bytes. Check that it is the right file.")
    decoded = from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best()
    if decoded is None:
        raise NeuroFedError(f"{path} is not a text file. Save it as UTF-8 text.")
    return str(decoded)


class _Loader(yaml.BaseLoader):
    """Reads every scalar as text, so that the schema decides its type: a site called `no` or `007` stays so."""

    def is_blank(self, value: yaml.Node) -> bool:
        """A key with nothing after it, or with `null`, counts as not given."""
        return isinstance(value, yaml.ScalarNode) and not value.style and value.value in ("", "~", "null")

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(problem="a key must be one word or phrase", problem_mark=key.start_mark)
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f'"{key.value}" is given twice', problem_mark=key.start_mark)
            # As in {epsilon:8} and {mu: 0,1}, which would otherwise lose a setting in silence.
            if node.flow_style and isinstance(value, yaml.ScalarNode) and not (value.value or value.style):
                problem = f"{key.value!r:.60} has no value (a colon needs a space after it, and a decimal a point)"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
        node.value = [(key, value) for key, value in node.value if not self.is_blank(value)]
        return super().construct_mapping(node, deep)


class _StrictLoader(_Loader):
    def is_blank(self, value: yaml.Node) -> bool:
        if super().is_blank(value):
            raise yaml.MarkedYAMLError(problem="a key has no value", problem_mark=value.start_mark)
        return False


def _check_before_loading(text: str, path: Path) -> None:
    aliases = depth = 0
    for event in yaml.parse(text):
        aliases += isinstance(event, yaml.AliasEvent)
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if aliases > MAX_YAML_ALIASES:
            raise NeuroFedError(f"{path} has more than {MAX_YAML_ALIASES} YAML aliases. Write the values out.")
        if depth > MAX_YAML_DEPTH:
            raise NeuroFedError(f"{path} is not valid YAML: it is over {MAX_YAML_DEPTH} levels deep. Check brackets.")
        if isinstance(event, yaml.ScalarEvent) and re.search("[\0\ud800-\udfff]", event.value):
            raise NeuroFedError(f"{path}: an escape in {event.value!a:.60} stands for no character. Remove it.")


def _values(content: Any) -> Iterator[Any]:
    yield content
    if isinstance(content, dict | list):
        for part in content.values() if isinstance(content, dict) else content:
            yield from _values(part)


def read_yaml(path: Path, *, blanks: bool = True) -> Mapping[str, Any]:
    """A YAML file of `key: value` lines, with every scalar as text. Without `blanks`, a key must have a value."""
    # No-break spaces come with text that is pasted from a web page.
    text = read_text(path, MAX_YAML_BYTES).replace("\N{NO-BREAK SPACE}", " ").expandtabs(4)
    try:
        _check_before_loading(text, path)
        content = yaml.load(text, _Loader if blanks else _StrictLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise NeuroFedError(f"{path}{line} is not valid YAML: {error.problem}. Correct that line.") from None
    except (yaml.YAMLError, ValueError, OverflowError):  # the last two, for numbers in escapes and directives
        raise NeuroFedError(f"{path} is not valid YAML. Write it as lines of `key: value`.") from None
    if not isinstance(content, dict):
        raise NeuroFedError(f"{path} holds no settings. Write it as lines of `key: value`.")
    if list(islice(_values(content), MAX_YAML_VALUES, MAX_YAML_VALUES + 1)):
        raise NeuroFedError(f"{path} holds more than {MAX_YAML_VALUES:,} values, with its aliases. Use fewer.")
    return content


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest right word, or else all of them."""
    choices = list(known)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f'Did you mean "{nearest[0]}"?' if nearest else f"Choose from: {', '.join(choices)}."


def check_member_name(name: str) -> str:
    """A site's or researcher's name must fit a certificate, and stay text in logs and spreadsheets."""
    if not re.fullmatch(r"\w([\w .'@-]*[\w.])?", name) or len(name.encode()) > 64:
        raise NeuroFedError(
            f"{name!r} cannot be a name. Start with a letter or digit, "
            "and use at most 64 letters, digits, spaces and . ' @ _ -"
        )
    return name
