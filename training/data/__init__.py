"""Training data sets, augmentation and batching."""
