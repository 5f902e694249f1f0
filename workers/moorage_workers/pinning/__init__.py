"""Running a job's code as it was submitted, while its data and `__file__` stay in its project."""
