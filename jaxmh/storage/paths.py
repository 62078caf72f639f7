"""Give Orbax a path that it reads literally.

Orbax uses a path as a glob pattern and as part of a URL, and its `epath` maps local directories
such as /gs/ and /s3/ to cloud storage. For such a directory, Orbax gets a symbolic link.
"""

import os
import re
import tempfile
from pathlib import Path

# TensorStore reserves the suffix ".__lock".
_LITERAL_PATH = re.compile(r"([A-Z]:)?([\w /-]|\.(?!__lock))*")


def is_literal_for_orbax(path: Path) -> bool:
    """Return whether Orbax reads an absolute path as that local path. This performs no I/O."""
    from etils import epath

    is_local = os.fspath(epath.Path(path)) == os.fspath(path)
    return is_local and _LITERAL_PATH.fullmatch(path.as_posix()) is not None


def create_literal_link(directory: Path) -> Path:
    """Create a link to `directory` in a new temporary directory, which the caller must remove."""
    # On a cluster, TMPDIR is often on the same file system as the checkpoint.
    for parent in (Path(tempfile.gettempdir()), Path("/tmp")):
        if is_literal_for_orbax(parent):
            link = Path(tempfile.mkdtemp(prefix="jaxmh", dir=parent), "checkpoint")
            link.symlink_to(directory, target_is_directory=True)
            return link
    raise OSError(
        f"Orbax cannot use the path {directory} directly, nor a link in {tempfile.gettempdir()}. "
        "Set TMPDIR to a local directory whose path has only letters and digits."
    )
