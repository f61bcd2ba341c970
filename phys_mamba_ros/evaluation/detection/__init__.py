"""Detection metrics and evaluation protocols."""
