import numpy as np

import moorage

BATCH = 512
STEPS = 100
HELD_OUT = 8192


def trial(table, rate, penalty):
    """Train on batches from all over `table`, and return the error on its held-out rows."""
    xp = moorage.context().xp  # CuPy on a GPU, NumPy otherwise.
    weights = xp.zeros(table.shape[1] - 1, dtype=xp.float32)
    for start in np.random.default_rng(0).integers(HELD_OUT, len(table) - BATCH, STEPS):
        batch = xp.asarray(table[start : start + BATCH])
        x, y = batch[:, :-1], batch[:, -1]
        weights -= rate * (x.T @ (x @ weights - y) / BATCH + penalty * weights)
    held_out = xp.asarray(table[:HELD_OUT])
    return float(xp.mean((held_out[:, :-1] @ weights - held_out[:, -1]) ** 2))
