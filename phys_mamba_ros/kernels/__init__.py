"""The selective scan, downsampling and correction kernels of each back end, and the `Correction` type."""
