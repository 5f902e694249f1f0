"""The policy for pools: which nodes to order, and which to give back."""
