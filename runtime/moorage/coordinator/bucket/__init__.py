"""The coordinator of a cluster with a bucket, which it never waits for while it serves."""
