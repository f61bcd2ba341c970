"""Rules for topic names that several nodes apply."""

from ..io.ros_messages import image_messages
from ..utils.errors import PhysMambaError
from .base_node import BaseNode


def check_no_feedback_loop(input_topics: list[str], output_topics: list[str]) -> None:
    """Raise `PhysMambaError` if a node would subscribe to one of its own image topics."""
    for topic in input_topics:
        if topic.removesuffix("/compressed") in output_topics:
            raise PhysMambaError(f"{topic} is both an input and an output")


def resolve_detection_topics(node: BaseNode) -> list[tuple[str, str]]:
    """Pair each topic of `image_topic`, or by default of `output_topic`, with its detections topic."""
    image_topics = node.resolve_topics("image_topic" if node.settings["image_topic"] else "output_topic")
    detections_topics = node.resolve_topics("detections_topic")
    if len(detections_topics) == 1 < len(image_topics):
        base_name = detections_topics[0].rpartition("/")[2]
        detections_topics = [image_messages.get_sibling_topic(topic, base_name) for topic in image_topics]
    if len(set(detections_topics)) != len(image_topics) or len(detections_topics) != len(image_topics):
        raise PhysMambaError(
            f"detections_topic is {node.settings['detections_topic']!r}; "
            f"expected a distinct topic for each of the {len(image_topics)} image topics"
        )
    return list(zip(image_topics, detections_topics, strict=True))
