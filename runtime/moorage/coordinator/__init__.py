"""The coordinator: the log's only writer, between clients and workers."""
