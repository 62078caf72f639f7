"""Compile a kernel's source with NVRTC, and have XLA launch it."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Any

import jax

from jaxmh.base.arrays import Array
from jaxmh.base.xla import PTX_CALL
from jaxmh.fusion.estimate import WARP
from jaxmh.fusion.source import Unsupported

ENTRY = "chains"
# Float32 quotients and roots are good to two units in the last place, as XLA's are on a GPU.
_OPTIONS = ("-w", "--prec-div=false", "--prec-sqrt=false")


@functools.lru_cache(maxsize=64)
def compiled(source: str, architecture: str, *options: str) -> tuple[str, str]:
    """PTX, and the compiler's log."""
    try:
        from cuda.bindings import nvrtc
    except ImportError as error:
        raise Unsupported("cuda-bindings is not installed") from error

    def text(name: str) -> str:
        # Not bytes: Python shares those of length one, and NVRTC would overwrite them for all.
        room = bytearray(getattr(nvrtc, f"nvrtcGet{name}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{name}")(program, room)
        return room.decode().rstrip("\0")

    program = nvrtc.nvrtcCreateProgram(source.encode(), b"chains.cu", 0, [], [])[1]
    flags = [x.encode() for x in (f"--gpu-architecture={architecture}", *_OPTIONS, *options)]
    try:
        if nvrtc.nvrtcCompileProgram(program, len(flags), flags)[0]:
            raise Unsupported(f"NVRTC failed: {text('ProgramLog')[:500]}")
        return text("PTX"), text("ProgramLog")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@dataclasses.dataclass(frozen=True)
class Card:
    """A kind of NVIDIA GPU. `capability` is such as "90"."""

    capability: str
    cores: int

    def prepare(self, source: str) -> None:
        compiled(source, f"compute_{self.capability}")

    def launch(
        self, source: str, operands: Sequence[Array], results: Sequence[Any], threads: int
    ) -> Sequence[Array]:
        """Its parameters are the operands and then the results."""
        # While there are few warps, each gets a scheduler to itself.
        block = WARP if threads <= 4 * WARP * self.cores else 4 * WARP
        settings = {
            "name": ENTRY,
            "kernel_type": "ptx",
            "kernel_data": compiled(source, f"compute_{self.capability}")[0],
            **{"grid_x": -(-threads // block), "grid_y": 1, "grid_z": 1},
            **{"block_x": block, "block_y": 1, "block_z": 1},
            "shared_mem_bytes": 0,
            "output_indices": list(range(len(operands), len(operands) + len(results))),
        }
        config = ", ".join(f"{name} = {json.dumps(value)}" for name, value in settings.items())
        call = jax.ffi.ffi_call(
            PTX_CALL, results, custom_call_api_version=2, legacy_backend_config=f"{{{config}}}"
        )
        return call(*operands)


@functools.cache
def card_of(device: Any) -> Card | None:
    if "cuda" not in device.client.platform_version.lower():
        return None
    return Card(str(device.compute_capability).replace(".", ""), int(device.core_count))
