"""Ridge regression by stochastic gradient descent: the local package of the sweep."""

from ridge.data import make_table
from ridge.training import trial

__all__ = ["make_table", "trial"]
