"""Tell JAX's code from the user's, by the file that defines it."""

import os

import jax

_JAX_DIRECTORY = jax.__path__[0] + os.sep

# These implement numerical functions. The rest of JAX also calls and wraps the user's functions.
_LIBRARY_PREFIXES = tuple(
    os.path.join(_JAX_DIRECTORY, *path.split("/"))
    for path in (
        *("_src/image", "_src/lax", "_src/nn", "_src/numpy", "_src/ops", "_src/random"),
        *("_src/prng", "_src/scipy", "_src/state", "_src/third_party", "experimental"),
    )
)


def is_jax_file(filename: str) -> bool:
    return filename.startswith(_JAX_DIRECTORY)


def is_jax_library_file(filename: str) -> bool:
    """Return whether the file belongs to `jax.numpy`, `jax.scipy` or another numerical package."""
    return filename.startswith(_LIBRARY_PREFIXES)


def get_path_in_jax(filename: str) -> str:
    """Return a path such as "_src/lax/slicing.py", or "" for a file outside JAX."""
    if not is_jax_file(filename):
        return ""
    return filename.removeprefix(_JAX_DIRECTORY).replace(os.sep, "/")
