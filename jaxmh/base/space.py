"""The shape of one chain's position, and its form as a flat vector."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax
import numpy as np

from jaxmh.base.arrays import Array, PyTree, default_float, namespace


@dataclasses.dataclass(frozen=True)
class Space:
    """Structure, shapes and dtypes of a position. Flat vectors follow `jax.tree.leaves` order."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[np.dtype[Any], ...]

    @classmethod
    def of(cls, position: PyTree, axes: slice = slice(None)) -> Self:
        leaves, structure = jax.tree.flatten(position)
        leaves = [leaf if hasattr(leaf, "dtype") else jax.typeof(leaf) for leaf in leaves]
        shapes = tuple(leaf.shape[axes] for leaf in leaves)
        return cls(structure, shapes, tuple(leaf.dtype for leaf in leaves))

    @classmethod
    def of_chains(cls, positions: PyTree) -> Self:
        """The space of positions that have the chain axis last."""
        return cls.of(positions, slice(-1))

    @functools.cached_property
    def size(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes)

    @property
    def nbytes(self) -> int:
        leaves = zip(self.shapes, self.dtypes, strict=True)
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in leaves)

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the flat vector."""
        return np.result_type(*set(self.dtypes))

    @property
    def flat(self) -> Self:
        """The space of its flat vectors."""
        return type(self).of(jax.ShapeDtypeStruct((self.size,), self.dtype))

    @functools.cached_property
    def is_flat(self) -> bool:
        return self.structure.num_nodes == len(self.shapes) == 1 and len(self.shapes[0]) == 1

    def example(self) -> PyTree:
        dtypes = (jax.dtypes.canonicalize_dtype(x, allow_extended_dtype=True) for x in self.dtypes)
        return self.structure.unflatten(map(jax.ShapeDtypeStruct, self.shapes, dtypes))

    def with_dtypes(self, dtypes: Sequence[Any]) -> Self:
        return dataclasses.replace(self, dtypes=tuple(np.dtype(dtype) for dtype in dtypes))

    def as_real(self) -> Self:
        """The same space with integers read as real numbers."""
        floats = [dtype for dtype in self.dtypes if dtype.kind == "f"]
        if any(dtype.itemsize < 4 for dtype in floats):
            raise TypeError("Half precision is too coarse to sample in: use float32 or float64.")
        real = np.result_type(*set(floats)) if floats else default_float()
        return self.with_dtypes([dtype if dtype.kind == "f" else real for dtype in self.dtypes])

    def cast(self, position: PyTree) -> PyTree:
        leaves = zip(jax.tree.leaves(position), self.dtypes, strict=True)
        return self.structure.unflatten(x if x.dtype == to else x.astype(to) for x, to in leaves)

    def ravel(self, position: PyTree) -> Array:
        """Join the leaves along the first axis. Axes after each leaf's own are kept."""
        if self.is_flat and position.dtype == self.dtype:
            return position
        leaves, dtype = jax.tree.leaves(position), self.dtype
        parts = [
            leaf.reshape(math.prod(shape), *leaf.shape[len(shape) :])
            for leaf, shape in zip(leaves, self.shapes, strict=True)
        ]
        parts = [part if part.dtype == dtype else part.astype(dtype) for part in parts]
        if len(parts) == 1:
            return parts[0]
        return np.concatenate(parts) if namespace(parts) is np else jax.lax.concatenate(parts, 0)

    def _split(self, vectors: Array, axis: int) -> Iterable[tuple[Array, tuple[int, ...]]]:
        sizes, parts = [math.prod(shape) for shape in self.shapes], [vectors]
        if len(sizes) > 1 and isinstance(vectors, np.ndarray):
            parts = np.split(vectors, np.cumsum(sizes[:-1]), axis)
        elif len(sizes) > 1:
            parts = list(jax.lax.split(vectors, sizes, axis))
        return zip(parts, self.shapes, strict=True)

    def unravel(self, vectors: Array) -> PyTree:
        """Undo `ravel`."""
        rest = vectors.shape[1:]
        return self.cast([part.reshape(shape + rest) for part, shape in self._split(vectors, 0)])

    def unravel_last(self, vectors: Array) -> PyTree:
        """As `unravel`, for vectors that lie along the last axis."""
        if self.is_flat and vectors.dtype == self.dtype:
            return vectors
        lead = vectors.shape[:-1]
        return self.cast([x.reshape(lead + shape) for x, shape in self._split(vectors, len(lead))])

    def per_entry(self, values: Sequence[Any]) -> Array:
        """One value for each leaf, repeated for each of its entries."""
        return np.repeat(values, [math.prod(shape) for shape in self.shapes])

    def leaf_names(self) -> list[str]:
        """Such as `prior.beta`, or `x` for a bare array."""
        paths = [path for path, _ in jax.tree.leaves_with_path(self.example())]
        stems = [jax.tree_util.keystr(path, simple=True, separator=".") for path in paths]
        return [x if x and not x[0].isdigit() else f"x.{x}".rstrip(".") for x in stems]

    def names(self) -> list[str]:
        """A name for each entry of the flat vector, such as `beta[2]`."""
        return [
            f"{stem}[{','.join(map(str, index))}]" if index else stem
            for stem, shape in zip(self.leaf_names(), self.shapes, strict=True)
            for index in np.ndindex(shape)
        ]

    def __str__(self) -> str:
        leaves = zip(self.dtypes, self.shapes, strict=True)
        described = self.structure.unflatten(f"{dtype}{list(shape)}" for dtype, shape in leaves)
        return str(described).replace("'", "")
