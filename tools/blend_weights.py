"""Interpolates two checkpoints of one network, such as a fine-tuned one and the one that it started from."""

import argparse
from pathlib import Path

from phys_mamba_ros.model import checkpoint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=Path)
    parser.add_argument("second", type=Path)
    parser.add_argument("fraction", type=float, help="0 gives the first checkpoint, and 1 the second")
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    first = checkpoint.load_network(arguments.first).state_dict()
    network = checkpoint.load_network(arguments.second)
    blended = {}
    for name, value in network.state_dict().items():
        is_added_output = name not in first and not name.startswith("statistics.frame.")
        start = 0 * value if is_added_output else first.get(name, value)  # A warm start adds those layers as zeros.
        blended[name] = start.lerp(value, arguments.fraction)
    network.load_state_dict(blended)
    checkpoint.save_checkpoint(network, arguments.output)


if __name__ == "__main__":
    main()
