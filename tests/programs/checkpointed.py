"""A script that samples into a checkpoint, for tests that kill it or run it in several processes.

    checkpointed.py FOLDER NUM_DRAWS [PORT PROCESS]

It prints a line when it is ready, and a digest of its result at the end.
"""

import hashlib
import sys

import jax
import numpy as np

import jaxmh
from jaxmh.engine import cost

folder, num_draws, *cluster = sys.argv[1:]
if cluster:
    address = f"127.0.0.1:{cluster[0]}"
    jax.distributed.initialize(address, 2, int(cluster[1]), coordinator_bind_address=address)
cost._SECOND, cost._HOST_WORK = 2e6, 0  # short pieces


def log_density(scales, x):
    return -0.5 * jax.numpy.sum((x / scales) ** 2)


print("ready", flush=True)
target = jax.tree_util.Partial(log_density, np.float32([1, 10, 100]))
result = jaxmh.sample(
    jax.random.key(0),
    target,
    np.zeros(3),
    jaxmh.MALA(),
    num_chains=101,
    num_draws=int(num_draws),
    num_warmup=100,
    checkpoint=folder,
    checkpoint_every=0,
    devices=jax.devices(),
)
assert result.converged
assert np.allclose(np.std(result.draws, axis=(0, 1)), [1, 10, 100], rtol=0.03)

if jax.device_count() > 1:  # the lower level, on arrays that span all the devices
    rows = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("c",)), jax.P("c"))
    starts = jax.device_put(np.zeros((64, 3), np.float32), rows)
    chains = jaxmh.warmup(jaxmh.start(jax.random.key(1), target, starts, jaxmh.HMC()), 100)
    assert jaxmh.diagnose(jaxmh.run(chains).draws).converged
    assert np.allclose(jaxmh.run(chains, statistics=True).statistics.variance, [1, 100, 1e4], 0.1)

arrays = jax.tree.leaves((result.draws, result.accept_rate, result.chains.states))
print("digest", hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in arrays)).hexdigest())
