"""The options that an engine's user passes to the plug-in."""

from typing import Any, NamedTuple

from quantgemm._formats import find_scheme
from quantgemm._native import Error
from quantgemm.models.discovery import normalize_patterns


class Options(NamedTuple):
    # These three are the arguments of `from_pretrained`.
    scheme: str | None
    input_format: str | None
    skip: list[str]
    # The scheme to which a floating-point output head is quantized.
    lm_head: str | None


def parse_options(name: str, fields: Any) -> Options:
    """Validates the JSON value `fields` of the setting `name`."""
    if not isinstance(fields, dict):
        raise Error(f'{name} is {fields!r}; it must be an object, such as {{"scheme": "int8"}}')
    for key, value in fields.items():
        if key not in Options._fields:
            raise Error(f"{name} has {key!r}; its keys must be among {', '.join(Options._fields)}")
        items = value if key == "skip" and isinstance(value, list) else [value]
        if not all(isinstance(item, str) for item in items):
            raise Error(f"{name}.{key} is {value!r}; it must be a string")
    options = Options(
        fields.get("scheme"),
        fields.get("input_format"),
        normalize_patterns(fields.get("skip", ())),
        fields.get("lm_head"),
    )
    if options.scheme is not None:
        find_scheme(options.scheme, options.input_format)
    elif options.input_format is not None:
        raise Error(f"{name}.input_format is {options.input_format!r}; it requires a scheme")
    if options.lm_head is not None:
        find_scheme(options.lm_head)
    return options
