"""Runtimes that execute the network and its kernels: ONNX Runtime, CUDA graphs and eager PyTorch."""
