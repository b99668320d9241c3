"""The CUDA targets: CUDA C through NVRTC, run on a device or in the simulator."""
