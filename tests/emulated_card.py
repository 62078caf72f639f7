"""A stand-in for a GPU: the generated source itself, built with a C++ compiler and run here."""

import ctypes
import dataclasses
import functools
import re
import subprocess
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from jaxmh.fusion.cuda import ENTRY, Card, card_of
from jaxmh.fusion.scan import FusedScan, forms_of, in_xla_loop

HEADER = Path(__file__).with_suffix(".h")
# Undefined arithmetic, or an index outside a thread's array, stops the tests.
CHECKED = ("-fsanitize=undefined,float-cast-overflow", "-fno-sanitize-recover=all")
BLOCK = 64


@functools.cache
def built(source, options):
    types = re.findall(r"([\w ]+\*) __restrict__", source)
    pointers = ", ".join(f"({kind})p[{number}]" for number, kind in enumerate(types))
    launcher = f"""extern "C" void launch(void** p, int blocks) {{
        launch_all([](void** p) {{ {ENTRY}({pointers}); }}, p, TEAM, blocks, {BLOCK}); }}"""
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/kernel.so"
        command = ["g++", "-w", "-shared", "-fPIC", *options, "-include", HEADER, "-o", library]
        done = subprocess.run(
            [*command, "-xc++", "-"], input=source + launcher, text=True, capture_output=True
        )
        assert done.returncode == 0, done.stderr[:2000]
        return ctypes.CDLL(library)


@dataclasses.dataclass(frozen=True)
class EmulatedCard(Card):
    capability: str = "90"
    cores: int = 132
    options: tuple = ("-O0",)

    def prepare(self, source):
        return built(source, self.options)

    def launch(self, source, operands, results, threads):
        library = self.prepare(source)

        # As bytes, since a callback's thread may not have float64 enabled.
        sizes = [jax.ShapeDtypeStruct((x.size * x.dtype.itemsize,), np.uint8) for x in results]

        def run(*operands):
            made = [np.full(x.shape, 77, np.uint8) for x in sizes]  # rubbish, as on a card
            arrays = [*map(np.ascontiguousarray, operands), *made]
            pointers = (ctypes.c_void_p * len(arrays))(*(x.ctypes.data for x in arrays))
            library.launch(pointers, -(-threads // BLOCK))
            return made

        made = jax.pure_callback(run, sizes, *(x.view(np.uint8) for x in map(jnp.ravel, operands)))
        return [
            x.view(form.dtype).reshape(form.shape) for x, form in zip(made, results, strict=True)
        ]


def scanned_both_ways(body, shared, carry, stride=1, rows=1, team=1, card=None):
    """By one kernel, on a GPU if there is one, and by `lax.scan`."""
    card = card or card_of(jax.devices()[0]) or EmulatedCard(options=CHECKED)
    scan = FusedScan(body, forms_of(shared, carry))

    @jax.jit
    def both(*inputs):
        with jax.default_matmul_precision("highest"):
            return scan(card, team, *inputs, rows), in_xla_loop(body, *inputs, rows)

    return jax.device_get(both(shared, carry, np.uint32(stride)))
