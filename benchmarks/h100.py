"""Compile for an H100 without having one, and count what the program asks of the card."""

import re
from typing import NamedTuple

import jax
from jax.experimental import topologies

DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "l2_cache_size": 50 * 2**20,
    "memory_bandwidth": 3_352_320_000_000,
    "device_memory_size": 84_942_979_072,
}
CAPABILITIES = {
    "75": "major: 7 minor: 5",
    "80": "major: 8",
    "90": "major: 9 feature_extension: ACCELERATED_FEATURES",
}
KERNELS = {"fusion", "custom-call", "copy", "sort"}


def compiled_text(function, *args, capability="90"):
    """XLA's optimised program for `jax.jit(function)`, ptxas included.

    With another `capability`, the card keeps the H100's sizes.
    """
    jax.devices()  # which loads the CUDA plug-in
    fields = " ".join(f"{name}: {value}" for name, value in DEVICE.items())
    fields += f" cuda_compute_capability {{ {CAPABILITIES[capability]} }}"
    config = (
        f'gpu_device_info {{ {fields} }} platform_name: "CUDA" '
        'device_description_str: "NVIDIA H100 80GB HBM3" dnn_version_info { major: 9 minor: 10 }'
    )
    card = topologies.get_topology_desc("h100", "cuda", target_config=config, topology="1x1x1")
    there = jax.NamedSharding(jax.sharding.Mesh(card.devices, ("card",)), jax.P())
    forms = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=there), args)
    return jax.jit(function).lower(*forms).compile().as_text()


class Count(NamedTuple):
    """Kernels launched, and times that the host waits for the card."""

    launches: float = 0
    waits: float = 0

    def plus(self, other, times=1):
        return Count(self.launches + times * other.launches, self.waits + times * other.waits)


def count(text, turns=1):
    """For one execution. A loop of unknown length is taken to make so many `turns`, and a branch
    to take its dearer side."""
    computations, entry = {}, None
    for line in text.splitlines():
        if head := re.match(r"(ENTRY )?%?([\w.-]+) \(.*\{$", line):
            lines = computations[head[2]] = []
            entry = head[2] if head[1] else entry
        elif computations and (instruction := re.search(r" = .*?[\]})] ([a-z-]+)\(", line)):
            lines.append((instruction[1], line))

    def called(line, attribute):
        found = re.findall(attribute + r"=(\{[^}]*\}|\S+)", line)
        return [of(name) for name in re.findall(r"%([\w.-]+)", " ".join(found))]

    def of(name):
        total = Count()
        for opcode, line in computations[name]:
            if opcode == "while":
                known = re.search(r"known_trip_count\D*(\d+)", line)
                total = total.plus(called(line, "body")[0], int(known[1]) if known else turns)
                if not known:
                    total = total.plus(called(line, "condition")[0].plus(Count(0, 1)), turns + 1)
            elif opcode == "conditional":
                total = total.plus(max(called(line, "_computations?"))).plus(Count(0, 1))
            elif opcode == "call":
                total = total.plus(called(line, "to_apply")[0])
            else:
                total = total.plus(Count(opcode in KERNELS))
        return total

    return of(entry)
