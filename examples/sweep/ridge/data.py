import numpy as np

COLUMNS = 64
NOISE = 0.1


def make_table(size):
    """`size` bytes of examples. The last column is a linear function of the others, plus noise."""
    rng = np.random.default_rng(0)
    table = rng.standard_normal((size // (4 * COLUMNS), COLUMNS), dtype=np.float32)
    weights = rng.standard_normal(COLUMNS - 1, dtype=np.float32)
    table[:, -1] = table[:, :-1] @ weights + NOISE * table[:, -1]
    return table
