"""Where nodes come from: a file for each provider, and `registry` to choose one."""
