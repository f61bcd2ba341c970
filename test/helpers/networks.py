"""Small networks with randomly perturbed weights."""

import torch

from phys_mamba_ros.model.config import NetworkConfig
from phys_mamba_ros.model.network import PhysMamba

TINY_CONFIG = NetworkConfig(
    view=32, widths=(8, 16), blocks=(1, 3), state=2, embedding=8, physics_view=16, physics_width=4
)
OPTICS_OVERRIDES = {"levels": False, "optics": True}


def make_perturbed_network(config):
    torch.manual_seed(0)
    network = PhysMamba(config)
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return network
