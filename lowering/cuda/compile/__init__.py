"""CUDA source to cubins, or to modules of the simulator."""
