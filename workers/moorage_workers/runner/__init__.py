"""The process in which a function job runs."""
