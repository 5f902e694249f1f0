"""What a runner knows about its device: NumPy on the CPU, CuPy on CUDA."""
