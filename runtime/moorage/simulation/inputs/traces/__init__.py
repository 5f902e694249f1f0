"""Workloads from files: one module for each source."""
