"""Traces the ONNX graphs that ship beside the weights. Run it after a change to the network's source."""

from phys_mamba_ros.model import checkpoint
from phys_mamba_ros.runtime import graphs
from phys_mamba_ros.runtime.tracing import trace_stages


def main() -> None:
    for stale_path in graphs.BUNDLED_GRAPH_DIRECTORY.glob("graphs-*.zip"):
        stale_path.unlink()
    for network in map(checkpoint.load_network, checkpoint.list_packaged_checkpoints()):
        path = graphs.BUNDLED_GRAPH_DIRECTORY / graphs.get_graph_file_name(network.config)
        graphs.write_stages(trace_stages(network), path)
        print(path)


if __name__ == "__main__":
    main()
