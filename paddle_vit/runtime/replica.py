"""Replicas: per-thread copies of a model's layers that share its weights.

Verified replicas are cached between predictions until the model's snapshot changes. Kernels read
the weights in place, so new weight values do not invalidate the cache.
"""

import contextlib
import itertools
import operator
import threading
import types
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_vit.models.introspection import list_layers
from paddle_vit.runtime.autograd import KernelContext
from paddle_vit.runtime.device import map_single_core
from paddle_vit.runtime.dispatch import install_kernels
from paddle_vit.runtime.locking import lock_layers
from paddle_vit.runtime.user_code import has_user_code, list_replaced_functions
from paddle_vit.runtime.verification import (
    REFERENCE_PLAN,
    ExecutionPlan,
    are_kernels_disabled,
    select_plan,
)

_CACHE_ATTRIBUTE = "_replica_cache"
_HOOKS = "_forward_pre_hooks", "_forward_post_hooks"
_COPIED_DICTS = "_sub_layers", "_parameters", "_buffers", *_HOOKS
_INTERNAL_ATTRIBUTES = vars(nn.Layer()).keys() - {"training", *_COPIED_DICTS}
_DICT_TYPES, _SEQUENCE_TYPES = (dict, OrderedDict), (list, tuple)


def replicate_layers(layers: Sequence[nn.Layer], tensors: Mapping[int, Tensor]) -> list[nn.Layer]:
    """Return a shallow copy of each layer. `tensors` replaces parameters, by their `id`."""
    clones = [object.__new__(type(layer)) for layer in layers]
    copies: dict[int, Any] = {**tensors, **dict(zip(map(id, layers), clones))}

    def get_copy(value: Any) -> Any:
        if isinstance(value, types.MethodType) and id(value.__self__) in copies:
            return types.MethodType(value.__func__, copies[id(value.__self__)])
        return copies.get(id(value), value)

    def copy_attribute(name: str, value: Any) -> Any:
        if type(value) in _DICT_TYPES and (
            name in _COPIED_DICTS or copies.keys() & map(id, value.values())
        ):
            return type(value)([(key, get_copy(item)) for key, item in value.items()])
        if type(value) in _SEQUENCE_TYPES and copies.keys() & map(id, value):
            return type(value)(map(get_copy, value))
        return get_copy(value)

    for layer, clone in zip(layers, clones):
        attributes = {
            k: copy_attribute(k, v) for k, v in vars(layer).items() if k not in _INTERNAL_ATTRIBUTES
        }
        vars(clone).update(vars(layer), **attributes)
    return clones


def take_snapshot(layers: Sequence[nn.Layer], with_modes: bool = True) -> list[Any]:
    """Return a cache key: the attributes, hooks and code that determine the layers' output."""
    snapshot: list[Any] = [nn.Layer.__call__, *list_replaced_functions()]
    ignored = _INTERNAL_ATTRIBUTES if with_modes else _INTERNAL_ATTRIBUTES | {"training"}
    for layer in layers:
        attributes = vars(layer)
        for name in itertools.filterfalse(ignored.__contains__, attributes):
            value = attributes[name]
            if type(value) in _DICT_TYPES:
                if value:  # most are empty, and this runs before every prediction
                    snapshot += value.values()
            elif type(value) in _SEQUENCE_TYPES:
                snapshot += value
            else:
                snapshot.append(value)
    layer_types = list(map(type, layers))
    for base in [base for layer_type in dict.fromkeys(layer_types) for base in layer_type.__mro__]:
        if base not in nn.Layer.__mro__:
            # A notebook's autoreload swaps the code inside a function.
            snapshot += [getattr(value, "__code__", value) for value in vars(base).values()]
    return snapshot + layer_types


def is_same_snapshot(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Compare two snapshots by object identity."""
    return len(first) == len(second) and all(map(operator.is_, first, second))


class Replica:
    """A copy of a model for one inference thread, with the overrides of `plan` installed."""

    def __init__(self, layers: list[nn.Layer], plan: ExecutionPlan) -> None:
        self.layers, self.context = replicate_layers(layers, {}), KernelContext()
        for clone in self.layers:  # instance attributes avoid the slow `Layer.__getattr__`
            vars(clone).update(clone._sub_layers | clone._parameters)
        install_kernels(self.layers, plan, self.context)


class ReplicaCache:
    """The verified plan and the replicas for one snapshot of a model, in evaluation mode.

    It neither reads nor changes the model's layers once it is built, so it needs no lock.
    """

    def __init__(self, layers: list[nn.Layer], use_onednn: bool, key: list[Any]) -> None:
        self.use_onednn, self.key = use_onednn, key
        self._template = replicate_layers(layers, {})
        for clone in self._template:
            clone.training = False
        self._plan: ExecutionPlan | None = None
        self._replicas: dict[tuple[int, ExecutionPlan], Replica] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copied or pickled model has no cache

    def get_plan(self, run: Callable[[nn.Layer], np.ndarray]) -> ExecutionPlan:
        """Return the plan, which the first call selects. `run` returns the output for a sample."""
        if self._plan is not None:
            return self._plan

        def run_plan(plan: ExecutionPlan) -> list[np.ndarray]:
            model = Replica(self._template, plan).layers[0]
            return map_single_core(paddle.no_grad()(run), [model], 1)

        expected = run_plan(REFERENCE_PLAN)
        plan = select_plan(self.use_onednn, run_plan, expected)
        # With a zero classifier head or non-finite weights all plans match, so do not cache.
        if np.isfinite(expected[0]).all() and expected[0].any():
            self._plan = plan
        return plan

    def get_replica(self, plan: ExecutionPlan) -> Replica:
        """Return the calling thread's replica, which is created on first use."""
        key = threading.get_ident(), plan
        if key not in self._replicas:
            self._replicas[key] = Replica(self._template, plan)
        return self._replicas[key]


def get_replica_cache(layers: list[nn.Layer], use_onednn: bool) -> ReplicaCache | None:
    """Return the cache of the model `layers[0]`, or None if that model must run in place.

    The model owns its cache, so both are freed together even if the cache refers to the model.
    """
    # An attribute of one of Paddle's private dicts, so that `vars(model)` is unchanged.
    attributes = vars(layers[0]._forward_pre_hooks)
    key = [*take_snapshot(layers, with_modes=False), use_onednn, are_kernels_disabled()]
    cache = attributes.get(_CACHE_ATTRIBUTE)
    if cache is None or not is_same_snapshot(cache.key, key):
        attributes.pop(_CACHE_ATTRIBUTE, None)
        if has_user_code(layers):
            return None
        cache = attributes[_CACHE_ATTRIBUTE] = ReplicaCache(layers, use_onednn, key)
    return cache


@contextlib.contextmanager
def borrow_model(model: nn.Layer) -> Iterator[tuple[nn.Layer, contextlib.ExitStack]]:
    """Yield a model that the caller may change temporarily, and the stack that undoes the changes.

    That is `model` itself, locked, if it has user code, and otherwise a private replica.
    """
    layers = list_layers(model)
    with lock_layers(layers) as cleanup:
        if has_user_code(layers):
            yield model, cleanup
            return
        replica = replicate_layers(layers, {id(p): p.detach() for p in model.parameters()})[0]
    with contextlib.ExitStack() as cleanup:
        yield replica, cleanup
