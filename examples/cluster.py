"""One script for a laptop and for a cluster: see cluster.slurm. Run it again to carry on.

Usage: cluster.py [CHAINS [STEPS]]
"""

import os
import sys

import jax
import numpy as np

import jaxmh

if int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:  # a lone task then keeps all its GPUs
    jax.distributed.initialize(heartbeat_timeout_seconds=30)  # before anything else that uses JAX


def log_density(x):
    return -0.5 * x @ x


sizes = dict(zip(("num_chains", "num_draws"), map(int, sys.argv[1:]), strict=False))
result = jaxmh.sample(
    jax.random.key(0), log_density, np.zeros(10), statistics=True, checkpoint="checkpoint", **sizes
)
if jax.process_index() == 0:
    result.summary()
