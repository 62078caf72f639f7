"""One process of several that sample together, with what goes wrong given as words.

    in_processes.py FOLDER PORT COUNT PROCESS WORD...

It prints a digest of its result at the end.
"""

import hashlib
import os
import signal
import sys

import jax
import numpy as np

import jaxmh
from jaxmh.auto import monitor, processes
from jaxmh.engine import cost

folder, port, count, me, *words = sys.argv[1:]
address, count, me = f"127.0.0.1:{port}", int(count), int(me)
jax.distributed.initialize(
    address, count, me, coordinator_bind_address=address, heartbeat_timeout_seconds=30
)
cost._SECOND, cost._HOST_WORK, processes._GRACE = 2e6, 0, 3  # short pieces, and short waits
note, last = monitor.Monitor.note, me == count - 1


def note_with_trouble(self, state):
    if state.counts and state.counts.have > 100:
        if "killed" in words or ("lost" in words and last):
            os.kill(os.getpid(), signal.SIGKILL)
        if "terminated" in words and last:
            os.kill(os.getpid(), signal.SIGTERM)
        if "failing" in words and last:
            raise ZeroDivisionError("in this process alone")
    note(self, state)


monitor.Monitor.note = note_with_trouble
devices = jax.devices()["some" in words :]
rows = jax.NamedSharding(jax.sharding.Mesh(np.array(devices), ("c",)), jax.P("c"))
data = np.linspace(0, 2, 12, dtype=np.float32) + (me if "unlike" in words else 0)
options = {"position": np.zeros(2), "num_chains": 48, "devices": devices}
if "some" in words and me == 0:
    print("digest none")
    sys.exit()
if "sharded-data" in words:
    data, options["devices"] = jax.device_put(data, rows), None
if "sharded-starts" in words:
    options = {"positions": jax.device_put(np.zeros((48, 2), np.float32), rows)}

result = jaxmh.sample(
    jax.random.key(0),
    jax.tree_util.Partial(lambda y, x: -0.5 * ((y[:, None] - x) ** 2).sum(), data),
    kernel=jaxmh.MALA(),
    num_draws=1000,
    num_warmup=60,
    statistics="statistics" in words,
    checkpoint=folder,
    checkpoint_every=1e6 if "terminated" in words else 0,
    **options,
)
assert result.converged
if last:
    result.summary()
saved = jaxmh.load(folder)
kept = saved.statistics.mean if "statistics" in words else saved.draws
assert abs(kept.mean() - 1) < 0.02
for shard in result.draws.addressable_shards if result.draws is not None else ():
    assert np.array_equal(shard.data, kept[shard.index])
print("digest", hashlib.sha256(np.asarray(kept).tobytes()).hexdigest())
