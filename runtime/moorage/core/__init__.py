"""The pure core: the state, how events change it, and what is decided from it."""
