"""The worker process. It runs no user code and holds no CUDA context."""
