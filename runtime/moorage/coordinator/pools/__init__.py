"""Carrying out what the policy decides about pools, through their providers."""
