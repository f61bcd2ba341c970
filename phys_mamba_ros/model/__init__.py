"""The Phys-Mamba network, its configuration and its checkpoint format."""
