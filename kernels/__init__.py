"""Arithmetic on a device: CUDA kernels, their CPU twins, and the DPIFrame compiler."""
