"""Timing and reporting shared by the benchmarks."""

import importlib.metadata
import importlib.util
import os
import platform
import time
from pathlib import Path

import jax
import numpy as np


def timed(function):
    """Seconds that one call takes, and its result."""
    began = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - began, result


def best_times(functions, repeats):
    """The best time of each function, taking turns so that all meet the same machine noise."""
    rounds = [{name: timed(f)[0] for name, f in functions.items()} for _ in range(repeats)]
    return {name: min(times[name] for times in rounds) for name in functions}


def print_header(*columns):
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def geometric_mean(values):
    return float(np.exp(np.mean(np.log(values))))


def installed(module):
    return importlib.util.find_spec(module) is not None


def describe_machine(*packages):
    device = jax.devices()[0]
    hardware = device.device_kind
    if device.platform == "cpu":
        info = Path("/proc/cpuinfo")
        lines = info.read_text().splitlines() if info.exists() else []
        names = [line.split(": ")[1] for line in lines if line.startswith("model name")]
        hardware = f"{names[0] if names else platform.machine()}, {os.cpu_count()} cores"
    versions = {dist.name: dist.version for dist in importlib.metadata.distributions()}
    found = [f"{name} {versions[name]}" for name in ("jax", *packages) if name in versions]
    return f"{hardware}; {', '.join(found)}"
