"""Losses, the optimizer and the training loop of the restoration network."""
