"""A folder of Orbax checkpoints, each a set of named arrays and some JSON, with checksums."""

import errno
import importlib
import json
import os
import re
import shutil
import weakref
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxmh.base.arrays import Array
from jaxmh.storage.isolation import call_isolated
from jaxmh.storage.paths import create_literal_link, is_literal_for_orbax

FORMAT = 2

# What file systems and file managers leave in a folder.
_CRUFT = re.compile(r"[.#@$].*|lost\+found|System Volume Information|Thumbs\.db|desktop\.ini")
_OURS = re.compile(r"(state-\d+|draws(-\d+){3,4})(\.orbax-checkpoint-tmp.*)?")

# How file systems report that they have no `flock`.
_NO_LOCK_ERRNOS = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP}


class DamagedError(OSError):
    pass


def _checksum(array: Array) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8))


def _writing_in(process: int, handlers: Any) -> Any:
    """Orbax's own handler writes NumPy arrays only in process 0."""
    import tensorstore

    class Handler(handlers.NumpyHandler):  # type: ignore[misc]
        async def serialize(self, values: Any, infos: Any, args: Any = None) -> list[Any]:
            for value, info in zip(values, infos, strict=True):
                spec = handlers.get_json_tspec_write(
                    info, True, value.shape, value.shape, value.dtype, process
                )
                await (await tensorstore.open(spec, create=True, context=info.ts_context)).write(
                    value
                )
            return []

    pairs = (np.ndarray, Handler()), (jax.Array, handlers.get_type_handler(jax.Array))
    return handlers.create_type_handler_registry(*pairs)


class Store:
    """Used by one process alone, whatever others there are."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        try:
            ocp = call_isolated(importlib.import_module, "orbax.checkpoint")
        except ModuleNotFoundError as error:
            error.add_note("Checkpoints need Orbax: install jaxmh with its [checkpoint] extra.")
            raise
        if "://" in os.fspath(folder):
            raise ValueError(
                f"A checkpoint goes in a folder of a mounted file system, not {folder}."
            )
        # Unlike Path.expanduser, this keeps a name such as "~draft" that is no user's home.
        self.folder = Path(os.path.expanduser(folder)).resolve()
        self._path = self.folder
        if not is_literal_for_orbax(self.folder):
            self._path = create_literal_link(self.folder)
            weakref.finalize(self, shutil.rmtree, self._path.parent)
        me = jax.process_index()
        alone = ocp.options.MultiprocessingOptions(me, {me}, f"jaxmh{me}")
        # Draws hardly compress, and trying takes longer than writing them.
        handler = call_isolated(
            ocp.PyTreeCheckpointHandler,
            use_compression=False,
            multiprocessing_options=alone,
            **({"type_handler_registry": _writing_in(me, ocp.type_handlers)} if me else {}),
        )
        self._orbax = call_isolated(ocp.Checkpointer, handler, multiprocessing_options=alone)

    def names(self) -> list[str]:
        """In order, unfinished writes included. Raises if the folder holds anything else."""
        found = sorted(os.listdir(self.folder)) if self.folder.exists() else []
        found = [name for name in found if not _CRUFT.fullmatch(name)]
        if others := [name for name in found if not _OURS.fullmatch(name)]:
            raise FileExistsError(
                f"{self.folder} holds {others[0]!r}, which is no part of a jaxmh checkpoint. "
                "Choose a new or empty folder."
            )
        return found

    def lock(self) -> Any:
        """A lock that dies with its holder, or None if another writer has it."""
        import filelock

        self.names()  # leave nothing in a folder that is someone else's
        self.folder.mkdir(parents=True, exist_ok=True)
        # The fallback is a marker file, which would outlive a killed job and block its successor.
        lock = filelock.FileLock(self.folder / ".lock", timeout=0, fallback_to_soft=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            return None
        except OSError as error:
            if error.errno not in _NO_LOCK_ERRNOS:
                raise
            raise OSError(
                error.errno,
                f"Cannot lock the checkpoint directory {self.folder}: its file system does not "
                f"support flock ({os.strerror(error.errno)}). Use a directory on another file "
                "system, or enable locks: mount Lustre with the flock option, or NFS with its "
                "lock service running. jaxmh.load needs no lock.",
            ) from error
        return lock

    def write(self, name: str, arrays: dict[str, Array], facts: dict[str, Any]) -> None:
        """Atomically: Orbax renames the finished folder into place. It counts once read back."""
        listed = [[key, x.dtype.name, x.shape, _checksum(x)] for key, x in arrays.items()]
        text = json.dumps({"arrays": listed, "facts": facts})
        notes = {"format": FORMAT, "text": text, "checksum": zlib.crc32(text.encode())}
        numbered = {str(index): x for index, x in enumerate(arrays.values()) if x.size}
        try:
            call_isolated(self._orbax.save, self._path / name, numbered, custom_metadata=notes)
            self.read(name)
        except (OSError, ValueError) as error:
            self.remove(name)
            raise OSError(
                f"Could not write a checkpoint in {self.folder}; is the disk full? The earlier "
                f"ones are whole, and the same call will carry on from there. The cause: {error}"
            ) from error

    def read(self, name: str) -> tuple[int, dict[str, Array], dict[str, Any]]:
        """Its format, arrays and facts."""
        path, shown = self._path / name, self.folder / name
        try:
            notes = call_isolated(self._orbax.metadata, path).custom_metadata
            if notes["format"] <= FORMAT:
                numbered = call_isolated(self._orbax.restore, path)
                return notes["format"], *self._checked(notes, numbered)
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise DamagedError(f"{shown} is damaged") from error
        raise ValueError(f"{shown} has format {notes['format']}, which needs a newer jaxmh.")

    @staticmethod
    def _checked(notes: Any, numbered: dict[str, Array]) -> tuple[dict[str, Array], dict[str, Any]]:
        if zlib.crc32(notes["text"].encode()) != notes["checksum"]:
            raise ValueError("The description fails its checksum.")
        contents, arrays = json.loads(notes["text"]), {}
        for index, (key, dtype, shape, checksum) in enumerate(contents["arrays"]):
            arrays[key] = np.empty(shape, dtype) if 0 in shape else numbered[str(index)]
            if _checksum(arrays[key]) != checksum or list(arrays[key].shape) != shape:
                raise ValueError(f"The array {key} fails its checksum.")
        return arrays, contents["facts"]

    def remove(self, name: str) -> None:
        shutil.rmtree(self.folder / name, ignore_errors=True)
