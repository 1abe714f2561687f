"""A quantized tensor and the conversions of its layout."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from quantgemm import _activation_order, _native, _ops, _stored
from quantgemm._dispatch import bind_function
from quantgemm._formats import Shape, get_layout, round_up
from quantgemm._guarded_tensor import GuardedTensor, WriteGuard
from quantgemm._memory import view_as_bytes
from quantgemm._native import PACKED_FLAG, Error
from quantgemm._records import COMPONENTS, Operand, Record

_native_prepare_into = bind_function("prepare_into")


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """Codes [..., K] with the tensors that decode them, wrapped without a copy."""

    values: Tensor
    scales: Tensor | None
    format: str
    global_scale: Tensor | None = None
    zero_points: Tensor | None = None
    # int32 [..., K]: stored column j is column permutation[j] of the represented matrix.
    permutation: Tensor | None = field(default=None, kw_only=True)
    # The flags that `prepare` computed. Kernels rely on them, so they hold for these tensors only.
    preparation: int = field(default=0, kw_only=True)

    @classmethod
    def from_groups(
        cls,
        values: Tensor,
        scales: Tensor,
        format: str,
        zero_points: Tensor | None = None,
        g_idx: Tensor | None = None,
    ) -> QuantizedTensor:
        """Integer weights whose codes are in input order, as in a GPTQ checkpoint.

        Column k belongs to the group `g_idx[..., k]`. Unless that is sorted, the result holds a
        copy of the codes in the order of the groups, and the `permutation` that describes it.
        """
        q = cls(values, scales, format, zero_points=zero_points)
        require_quantized("q", q)
        if g_idx is None:
            return q
        layout = get_layout(format)
        if not isinstance(g_idx, Tensor) or values.dim() < 2:
            raise Error("g_idx must be a tensor [..., K], and values a tensor [..., N, K]")
        permutation = _activation_order.find_permutation(g_idx.to(q.device), layout, q.shape)
        if permutation is None:
            return q
        if not layout.has_integer_groups or values.dtype != layout.values_dtype:
            raise Error(
                f"g_idx is unsorted and the weights are {format} in {values.dtype}; "
                "activation order needs integer groups, such as int4 in torch.uint8"
            )
        values = _activation_order.gather_columns(values, permutation, layout.bits)
        return replace(q, values=values, permutation=permutation)

    def to_groups(self) -> tuple[Tensor, Tensor | None]:
        """The `values` and `g_idx` that `from_groups` takes. g_idx is None if it is sorted."""
        values = untile_scales(self).values if self.preparation else self.values
        if self.permutation is None:
            return values, None
        layout = get_layout(self.format)
        return _activation_order.restore_input_order(values, self.permutation, layout)

    def __repr__(self) -> str:
        prepared = ", prepared" if self.preparation else ""
        return f"QuantizedTensor({list(self.shape)}, {self.format}, {self.device}{prepared})"

    @property
    def shape(self) -> torch.Size:
        """In elements, of which a byte of `values` may hold more than one."""
        return torch.Size(get_layout(self.format).get_logical_shape(self._get_codes().shape))

    @property
    def device(self) -> torch.device:
        return self._get_codes().device

    def _get_codes(self) -> Tensor:
        return self.values

    def to(self, device: torch.device | str | int) -> QuantizedTensor:
        """The tensor on `device`. Prepared weights are prepared again there."""
        target = torch.device(device)
        moved = map_tensors(self, lambda tensor: tensor.to(target))
        if all(map(operator.is_, get_components(moved), get_components(self))):
            return self
        return prepare(moved) if self.preparation else moved

    def __reduce__(self) -> tuple[Any, ...]:
        plain = untile_scales(self) if self.preparation else self
        # The pickle module cannot read torch's float8 tensors back.
        tensors = [t if t is None else (view_as_bytes(t), t.dtype) for t in get_components(plain)]
        if plain.permutation is None:
            tensors.pop()  # Keeps such pickles readable by releases without permutations.
        return _restore, (_stored.VERSION, tensors, plain.format, bool(self.preparation))


class _PackedGuard(WriteGuard):
    """Marks codes in the kernels' own order, which only `preparation` makes decodable."""


# By the id of the component, which the view keeps alive.
_read_only_views: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


def _get_read_only_view(name: str, operand: Record) -> Tensor | None:
    component: Tensor | None = getattr(operand, name)
    if type(component) is not Tensor or component.is_meta:
        return component
    view = _read_only_views.get(id(component))
    if view is None:
        is_packed = name == "values" and operand.preparation & PACKED_FLAG
        guard = (_PackedGuard if is_packed else WriteGuard)(name, component)
        view = _read_only_views[id(component)] = GuardedTensor.from_guard(guard)
    return view


def _define_component(name: str) -> Any:
    def get_component(q: _PreparedTensor) -> Tensor | None:
        if torch.compiler.is_compiling():  # A graph would write to the memory without the guard.
            return torch.compiler.disable(_get_read_only_view)(name, q._operand)  # type: ignore[no-any-return]
        return _get_read_only_view(name, q._operand)

    return property(get_component)


class _PreparedTensor(QuantizedTensor):
    """Exposes read-only views, since a write would invalidate the layout and the flags.

    Calls read the plain tensors in `_operand`, so the views cost them nothing.
    """

    _operand: Record
    values = _define_component("values")
    scales = _define_component("scales")
    global_scale = _define_component("global_scale")
    zero_points = _define_component("zero_points")
    permutation = _define_component("permutation")
    format: Any = property(lambda self: self._operand.format)
    preparation: Any = property(lambda self: self._operand.preparation)

    def __new__(cls, *_: Any, **__: Any) -> _PreparedTensor:
        """`wrap_operand` bypasses this, so that only `dataclasses.replace` calls it."""
        raise Error(
            "the weights are prepared, so their fields cannot be replaced; "
            "replace those of untile_scales(weights), and prepare the result"
        )

    def _get_codes(self) -> Tensor:
        codes: Tensor = self._operand.values
        return codes


def _restore(version: int, *state: Any) -> QuantizedTensor:
    """Pickles name this function, so it keeps its name and module."""
    _stored.require_readable("the pickled tensor", version)
    tensors, format, prepared = state
    components = {
        name: pair and pair[0].view(pair[1])
        for name, pair in zip(COMPONENTS, tensors, strict=False)
    }
    q = QuantizedTensor(format=format, **components)
    return prepare(q) if prepared else q


torch.serialization.add_safe_globals([_restore])


def as_operand(q: QuantizedTensor) -> Record:
    """The fields of `q`. The tensors of prepared weights are writable here."""
    if type(q) is _PreparedTensor:
        return q._operand
    return Operand(
        q.values, q.scales, q.global_scale, q.zero_points, q.permutation, q.format, q.preparation
    )


def wrap_operand(operand: Record) -> QuantizedTensor:
    values, scales, global_scale, zero_points, permutation, format, preparation = operand
    if not preparation:
        return QuantizedTensor(
            values, scales, format, global_scale, zero_points, permutation=permutation
        )
    prepared = object.__new__(_PreparedTensor)
    object.__setattr__(prepared, "_operand", Operand(*operand))
    return prepared


def get_components(q: QuantizedTensor) -> tuple[Tensor | None, ...]:
    """The tensors of `q` in the order of `COMPONENTS`, with None for those that it lacks."""
    return tuple(as_operand(q)[: len(COMPONENTS)])


def map_components(
    q: QuantizedTensor, function: Callable[[str, Tensor], Tensor]
) -> QuantizedTensor:
    """Applies `function(name, tensor)`. A prepared result must be prepared again before use."""
    named_tensors = zip(COMPONENTS, get_components(q), strict=True)
    mapped = [None if tensor is None else function(name, tensor) for name, tensor in named_tensors]
    return wrap_operand((*mapped, q.format, q.preparation))


def map_tensors(q: QuantizedTensor, function: Callable[[Tensor], Tensor]) -> QuantizedTensor:
    """`map_components` for a function that treats all components alike."""
    return map_components(q, lambda _, tensor: function(tensor))


def require_quantized(name: str, q: object, alternatives: str = "") -> None:
    if type(q) is _PreparedTensor:
        return
    if not isinstance(q, QuantizedTensor):
        raise Error(f"{name} is a {type(q).__name__}; it must be {alternatives}a QuantizedTensor")
    if not isinstance(q.values, Tensor) or q.values.dim() == 0 or q.values.itemsize != 1:
        raise Error(f"{name}.values must be a tensor [..., K] of int8, float8 or packed codes")
    is_packed = type(q.values) is GuardedTensor and type(q.values._guard) is _PackedGuard
    if is_packed and not q.preparation & PACKED_FLAG:
        raise Error(
            f"{name}.values comes from prepared weights, whose codes are in a private order; "
            "pass those weights, or take the values of untile_scales(weights)"
        )


def _relayout(q: QuantizedTensor, modifier: str) -> QuantizedTensor:
    require_quantized("q", q)
    format = get_layout(f"{q.format}:{modifier}").name
    operand = as_operand(q)
    result = wrap_operand(_ops.merge_relayout(_ops.relayout(format, operand), format, operand))

    def finish_component(name: str, tensor: Tensor) -> Tensor:
        is_shared: bool = tensor is getattr(operand, name)
        if q.preparation and is_shared:  # The result is writable.
            return tensor.clone(memory_format=torch.contiguous_format)
        return tensor.contiguous() if name == "zero_points" else tensor

    return map_components(result, finish_component)


def tile_scales(q: QuantizedTensor) -> QuantizedTensor:
    """NVFP4 or MX `q` with its scales in the 128x4 tiling, padded with zeros."""
    return _relayout(q, "tiled")


def untile_scales(q: QuantizedTensor) -> QuantizedTensor:
    """`q` in the plain layout of checkpoints: row-major scales, and codes in the order of K."""
    return _relayout(q, "untiled")


def _allocate_group_terms(like: Tensor, shape: Shape, column_multiple: int) -> Tensor:
    """Scales or zero points. With a `column_multiple`, column-major with columns padded to it."""
    if not column_multiple:
        return like.new_empty(shape)
    *leading, row_count, group_count = shape
    padded = like.new_zeros((*leading, group_count, round_up(row_count, column_multiple)))
    return padded[..., :row_count].mT


def prepare(q: QuantizedTensor) -> QuantizedTensor:
    """A copy of weights in the layout that their device reads fastest.

    Synchronizes the current stream. The result is read-only, and its layout private to the kernels.
    """
    require_quantized("q", q)
    source = as_operand(q)
    if source.values.is_meta:
        return wrap_operand(source._replace(preparation=0))
    source = _ops.make_operand_foldable(source)
    name, row_stride, column_multiple = _native.get_prepared_layout(
        q.format, source.values.get_device(), q.shape[-1]
    )
    format, layout = str(name), get_layout(q.format)

    def allocate(component: str, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, Tensor):
            raise Error(f"q.{component} is a {type(tensor).__name__}; it must be a tensor")
        if component == "values":
            return tensor.new_empty((*tensor.shape[:-1], row_stride))[..., : tensor.shape[-1]]
        if layout.has_integer_groups and component in ("scales", "zero_points"):
            return _allocate_group_terms(tensor, layout.get_scales_shape(q.shape), column_multiple)
        if component == "scales":
            return tensor.new_empty(_ops.get_scales_shape(source, format))
        # The native call's synchronization covers this copy too.
        return tensor.detach().clone(memory_format=torch.contiguous_format)

    storage = as_operand(map_components(q, allocate))._replace(format=format, preparation=0)
    return wrap_operand(storage._replace(preparation=_native_prepare_into(storage, source)))
