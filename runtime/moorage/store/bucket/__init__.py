"""Large payloads, sealed history and checkpoints in an S3-compatible store."""
