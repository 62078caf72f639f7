"""Restore a noisy image of four colours under a Potts prior."""

import jax
import matplotlib.pyplot as plt
import networkx as nx
import numpy as np

import jaxmh

SIDE, COLOURS, KEPT = 40, 4, 0.6

rows, columns = np.indices((SIDE, SIDE)) / SIDE
image = np.where(
    np.hypot(rows - 0.5, columns - 0.5) < 0.25, 3, (1.5 * (rows + columns)).astype(int)
)
random = np.random.default_rng(0)
wrong = (image + random.integers(1, COLOURS, image.shape)) % COLOURS
noisy = np.where(random.random(image.shape) < KEPT, image, wrong).ravel()

likelihood = np.where(noisy[:, None] == np.arange(COLOURS), KEPT, (1 - KEPT) / (COLOURS - 1))
model = jaxmh.Potts(nx.grid_2d_graph(SIDE, SIDE), COLOURS, field=np.log(likelihood))
chains = jaxmh.start(jax.random.key(0), model, np.tile(noisy, (32, 1)), jaxmh.SpinSweep(model))
draws = jaxmh.run(jaxmh.warmup(chains, 1000), 50, thin=20).draws
restored = np.argmax([np.mean(draws == colour, axis=(0, 1)) for colour in range(COLOURS)], axis=0)
print(f"{np.mean(restored == image.ravel()):.0%} of the pixels are right.")

panels = plt.subplots(1, 3, figsize=(6, 2.3), layout="constrained")[1]
shown = {"true": image, "noisy": noisy, "likeliest colours": restored}
for panel, (title, pixels) in zip(panels, shown.items(), strict=True):
    panel.imshow(pixels.reshape(SIDE, SIDE))
    panel.set(title=title, xticks=[], yticks=[])
plt.savefig("potts.png", dpi=100)
