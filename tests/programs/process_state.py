"""Sample into a checkpoint after `jax.distributed.initialize`, and check the process's state.

    process_state.py DIRECTORY PORT

It prints "preempted" once JAX's own SIGTERM handler has reported a signal sent after `sample`.
"""

import asyncio
import itertools
import logging
import os
import signal
import sys
import time

import jax
from jax.experimental import multihost_utils

import jaxmh

directory, port = sys.argv[1:]
address = f"127.0.0.1:{port}"
jax.distributed.initialize(address, 1, 0, coordinator_bind_address=address)
event_loop = asyncio.new_event_loop()
asyncio.set_event_loop(event_loop)

kernel = jaxmh.RandomWalk(2.0)
options = {"num_chains": 32, "num_warmup": 0, "checkpoint": directory}
jaxmh.sample(jax.random.key(0), lambda x: -0.5 * x**2, 0.0, kernel, **options)

assert asyncio.get_event_loop() is event_loop
assert not logging.root.handlers
os.kill(os.getpid(), signal.SIGTERM)
for step in itertools.count():
    if multihost_utils.reached_preemption_sync_point(step):
        break
    time.sleep(0.02)
print("preempted")
