"""Maps keys between a checkpoint and a model, by the conversion rules of transformers."""

import copy
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from quantgemm.models.discovery import is_experts

# What checkpoints call an expert's gate, up and down projections.
_PROJECTION_NAMES = (
    ("gate_proj", "up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("fc1", "fc3", "fc2"),
)
_PROJECTION_INDEX = {name: i for names in _PROJECTION_NAMES for i, name in enumerate(names)}
_EXPERT_WEIGHT = re.compile(r"(\d+)\.(\w+)\.weight")


class Target(NamedTuple):
    """Where transformers loads a stored tensor."""

    # Several if `converter` splits the tensor.
    keys: tuple[str, ...]
    # Splits, joins or permutes tensors. `pattern` is its source pattern that matched.
    converter: Any = None
    pattern: str | None = None


class ExpertSlot(NamedTuple):
    layer: str
    expert: int
    # 0 for gate, 1 for up and 2 for down.
    projection: int


def sort_keys(keys: Iterable[str]) -> list[str]:
    """In transformers' order, on which some of its rules depend."""
    return sorted(keys, key=dot_natural_key)


def _apply_renamings(key: str, renamings: Iterable[Any]) -> str:
    for renaming in renamings:
        key, _ = renaming.rename_source_key(key)
    return key


def _split_rules(rules: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    return renamings, [rule for rule in rules if isinstance(rule, WeightConverter)]


class KeyMapper:
    """From stored keys to those of `model`, whose layers are still in floating point."""

    def __init__(self, model: Any, rules: Sequence[Any] | None = None) -> None:
        self.model = model
        self.state: dict[str, Tensor] = model.state_dict()
        self.modules = dict(model.named_modules(remove_duplicate=False))
        self._renamings, self._converters = _split_rules(
            get_model_conversion_mapping(model) if rules is None else rules
        )
        self._by_pattern = {p: rule for rule in self._converters for p in rule.source_patterns}
        self._prefix = model.base_model_prefix

    def rename_key(self, stored_key: str) -> str:
        return _apply_renamings(stored_key, self._renamings)

    def find_target(self, stored_key: str) -> Target | None:
        key, pattern = rename_source_key(
            stored_key, self._renamings, self._converters, self._prefix, self.state
        )
        if key not in self.state and stored_key in self.state:
            key, pattern = stored_key, None
        if key not in self.state:
            return None
        if pattern is None:
            return Target((key,))
        converter = self._by_pattern[pattern]
        first = converter.target_patterns[0]
        keys = tuple(key.replace(first, target) for target in converter.target_patterns)
        return Target(keys, converter, pattern)

    def find_owner(self, stored_key: str) -> tuple[str, str]:
        """The innermost module of the model that contains the key, and the rest of the key."""
        key = self.rename_key(stored_key)
        # The checkpoint may be of the base model where the model has a head, or the reverse.
        candidates = key, f"{self._prefix}.{key}", key.removeprefix(f"{self._prefix}."), stored_key
        return min(map(self._split_at_owner, candidates), key=lambda pair: pair[1].count("."))

    def _split_at_owner(self, key: str) -> tuple[str, str]:
        owner = key.rpartition(".")[0]
        while owner not in self.modules:
            owner = owner.rpartition(".")[0]
        return owner, key.removeprefix(f"{owner}.")

    def find_expert_slot(self, stored_key: str) -> ExpertSlot | None:
        """For the weight of one expert's projection, which the model keeps in a stack."""
        owner, remainder = self.find_owner(stored_key)
        match = _EXPERT_WEIGHT.fullmatch(remainder)
        if match and match[2] in _PROJECTION_INDEX and is_experts(self.modules[owner]):
            return ExpertSlot(owner, int(match[1]), _PROJECTION_INDEX[match[2]])
        return None

    def get_projection_names(self, layer: str) -> tuple[str, str, str]:
        return self.find_merged_projection_names(layer) or _PROJECTION_NAMES[0]

    def find_merged_projection_names(self, layer: str) -> tuple[str, str, str] | None:
        """The names under which transformers stacks the separate experts of `layer`, if it does."""
        for names in _PROJECTION_NAMES:
            key, pattern = rename_source_key(f"{layer}.0.{names[0]}.weight", [], self._converters)
            # A converter for the gate and up layers of dense MLPs may match too.
            if pattern is not None and key in self.state:
                return names
        return None


class KeyInverter:
    """From the keys of a model to those of its original checkpoints.

    transformers' rules do not all invert, so a key stays the model's unless it maps back.
    """

    def __init__(self, mapper: KeyMapper, rules: Sequence[Any] | None) -> None:
        if rules is None:
            defaults = get_model_conversion_mapping(mapper.model, add_legacy=False)
            rules = [rule for rule in defaults if not isinstance(rule, PrefixChange)]
        self._mapper, self._rules = mapper, list(rules)
        self._renamings, self._converters = _split_rules(
            [rule.reverse_transform() for rule in reversed(self._rules)]
        )

    def invert_module(self, name: str) -> str:
        """The stored name of a module whose `weight` is replaced by several tensors."""
        key = f"{name}.weight"
        stored_key = _apply_renamings(key, self._renamings)
        stored_name = stored_key.removesuffix(".weight")
        renamed = self._mapper.rename_key(stored_key)
        renames_scales = (
            self._mapper.rename_key(f"{stored_name}.weight_scale") == f"{renamed}_scale"
        )
        maps_back = ".".join(self._mapper.find_owner(stored_key)) == key
        return stored_name if renames_scales and maps_back else name

    def _invert_key(self, key: str) -> str:
        stored_key = _apply_renamings(key, self._renamings)
        target = self._mapper.find_target(stored_key)
        return stored_key if target is not None and target.keys == (key,) else key

    def _find_conversion(self, key: str) -> str | None:
        """An identifier shared by the keys that a converter turns into the same tensors."""
        converted, pattern = rename_source_key(key, [], self._converters)
        return None if pattern is None else converted

    def invert_state(
        self, state: dict[str, Tensor], quantized_keys: Iterable[str]
    ) -> dict[str, Tensor]:
        """Renames and converts `state`. Tensors are never joined with any of `quantized_keys`."""
        excluded = set(map(self._find_conversion, quantized_keys))
        stored: dict[str, Tensor] = {}
        groups: dict[str, dict[str, Tensor]] = {}
        for key in sort_keys(state):
            conversion = self._find_conversion(key)
            if conversion is None or conversion in excluded:
                stored[self._invert_key(key)] = state[key]
            else:
                groups.setdefault(conversion, {})[key] = state[key]
        model = copy.copy(self._mapper.model)
        model._weight_conversions = self._rules
        for group in groups.values():
            converted = revert_weight_conversion(model, group)
            targets = {
                target and target.keys for target in map(self._mapper.find_target, converted)
            }
            maps_back = len(targets) == 1 and set(targets.pop() or ()) == group.keys()
            stored |= converted if maps_back else group
        return stored
