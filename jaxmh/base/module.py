"""Immutable dataclasses that are pytrees."""

import dataclasses
import operator
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Self, dataclass_transform

import jax


def static(**options: Any) -> Any:
    """Mark a field as part of the compiled program, not one of its inputs."""
    return dataclasses.field(metadata={"static": True}, **options)


def _getter(names: list[str]) -> Callable[[Any], tuple[Any, ...]]:
    if len(names) > 1:
        return operator.attrgetter(*names)
    return (lambda module: (getattr(module, names[0]),)) if names else lambda module: ()


def _get_transient_names(cls: type) -> list[str]:
    """Return the attributes that a class declares outside its pytree, with a default of None or 0.

    `replace` may set them, and flattening resets them.
    """
    return [
        name
        for name, default in vars(cls).items()
        if not name.startswith("_") and (default is None or (type(default) is int and default == 0))
    ]


@dataclass_transform(field_specifiers=(static, dataclasses.field))
class Module:
    """Base class whose subclasses become dataclasses and pytrees. A field is assigned only once.

    Unflattening skips `__init__`, so a constructor validates once and never sees the tracers or
    placeholders that JAX puts in the leaves.
    """

    _has_constructor = False
    _replaceable_names = frozenset[str]()

    def __init_subclass__(cls) -> None:
        # A written constructor validates, so no generated one may hide it from a subclass.
        cls._has_constructor = cls._has_constructor or "__init__" in vars(cls)
        dataclasses.dataclass(eq=False, init=not cls._has_constructor)(cls)
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        cls._replaceable_names = frozenset(field.name for field in fields).union(
            _get_transient_names(cls)
        )
        fixed = [field.name for field in fields if field.metadata.get("static")]
        traced = [field.name for field in fields if field.name not in fixed]
        paths, names = [jax.tree_util.GetAttrKey(name) for name in traced], fixed + traced
        get_traced, get_fixed = _getter(traced), _getter(fixed)

        def flatten(module: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
            return get_traced(module), get_fixed(module)

        def flatten_with_paths(module: Any) -> tuple[list[Any], tuple[Any, ...]]:
            children, constants = flatten(module)
            return list(zip(paths, children, strict=True)), constants

        def unflatten(constants: Any, children: Iterable[Any]) -> Any:
            module = object.__new__(cls)
            module.__dict__.update(zip(names, (*constants, *children), strict=False))
            return module

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_paths, unflatten, flatten)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__:
            raise AttributeError(f"{name} is assigned once. Make a copy with .replace({name}=...).")
        if name not in self.__dataclass_fields__:  # type: ignore[attr-defined]
            raise AttributeError(
                f"Declare {name} in the body of {type(self).__name__}, as a field."
            )
        self.__dict__[name] = value

    def _assign(self, **fields: Any) -> None:
        self.__dict__.update(fields)

    def _store(self, **tables: Any) -> None:
        """Assign tables on the device, so that an eager `mh_step` does not copy them every time."""
        with jax.core.eval_context():
            self._assign(**jax.device_put(tables))

    def replace(self, **fields: Any) -> Self:
        """Return a copy with some fields changed.

        An unknown name raises `TypeError`. Values are not checked here, because this runs in every
        step: a kernel checks its own when it is bound.
        """
        if not self._replaceable_names.issuperset(fields):
            raise TypeError(self._describe_unknown_fields(fields))
        module = object.__new__(type(self))
        module.__dict__.update(self.__dict__, **fields)
        return module

    def _describe_unknown_fields(self, names: Iterable[str]) -> str:
        unknown_names = [repr(name) for name in names if name not in self._replaceable_names]
        valid_names = sorted(self._replaceable_names)
        return (
            f"{type(self).__name__} has no field {', '.join(unknown_names)}. "
            f"replace accepts: {', '.join(valid_names)}."
        )


def is_shipped(part: object) -> bool:
    """Whether its class is the library's own, whose law the library's tests cover."""
    return type(part).__module__.startswith("jaxmh.")


class Constant:
    """A value that is not traced, compared by value where it can be and else by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._identity = (type(value), value) if isinstance(value, Hashable) else id(value)
        try:
            self._hash = hash(self._identity)
        except TypeError:  # a frozen dataclass that holds arrays
            self._identity = self._hash = id(value)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._identity == other._identity

    def __reduce__(self) -> tuple[Any, ...]:
        return Constant, (self.value,)

    def __repr__(self) -> str:
        return repr(self.value)
