"""The table of checkpoint formats. A new format is a module and an entry in `FORMATS`."""

from collections.abc import Sequence

from quantgemm._formats import find_scheme
from quantgemm._native import Error
from quantgemm.checkpoints.formats import (
    auto_round,
    awq,
    bitsandbytes,
    compressed_tensors,
    fp8,
    gptq,
    modelopt,
    mxfp4,
)
from quantgemm.checkpoints.formats.storage import (
    CheckpointFormat,
    Config,
    QuantizedLayer,
    Storage,
    StorageResolver,
    Writer,
    get_family,
    list_schemes,
)

# A model is saved by the first writer that accepts it.
FORMATS = (
    mxfp4.FORMAT,
    bitsandbytes.FORMAT,
    compressed_tensors.FORMAT,
    modelopt.FORMAT,
    fp8.FORMAT,
    gptq.FORMAT,
    awq.FORMAT,
    auto_round.FORMAT,
)
# Those of all formats, so that codes are recognized under a wrong or missing config too.
MARKERS = {suffix: own for format in FORMATS for suffix, own in format.markers.items()}
CONFIG_FILES = {name: parse for format in FORMATS for name, parse in format.config_files.items()}


def find_format(config: Config) -> CheckpointFormat:
    method = config.get("quant_method")
    for format in FORMATS:
        if format.method == method or (method is None and format.identifying_field in config):
            return format
    methods = ", ".join(format.method for format in FORMATS)
    raise Error(f"quant_method is {method!r}; it must be one of {methods}")


def find_writer(layers: Sequence[QuantizedLayer]) -> Writer:
    return next(f.writer for f in FORMATS if f.writer is not None and f.writer.accepts(layers))


def make_resolver(
    config: Config, scheme: str | None, input_format: str | None = None
) -> StorageResolver:
    """The resolver for `config`.

    `scheme` and `input_format` choose other activations for the weights of the scheme's family.
    All other layers resolve as stored.
    """
    resolve_stored = find_format(config).make_resolver(config)
    scheme_family = None if scheme is None else get_family(find_scheme(scheme).weights)

    def resolve_storage(names: Sequence[str]) -> Storage:
        storage = resolve_stored(names)
        if scheme is None or scheme_family != get_family(storage.format):
            if storage.unsupported_inputs is not None:
                choices = " or ".join(repr(s.name) for s in list_schemes(storage.format))
                raise Error(
                    f"{names[0]} has {storage.unsupported_inputs}, which no scheme matches; pass "
                    f"scheme={choices} to run its weights with other activations"
                )
            return storage
        if scheme == storage.scheme:
            return storage._replace(input_format=input_format or storage.input_format)
        return storage._replace(
            scheme=scheme, input_format=input_format, static_input=(), outlier_threshold=None
        )

    return resolve_storage
