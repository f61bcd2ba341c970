"""Assigns valid ROS 2 names to topics. rosbag2 cannot play a name such as ROS 1's /cam/0/image_raw."""

import logging
import re
from collections.abc import Iterable
from itertools import count

log = logging.getLogger(__name__)

_DIGIT_PREFIX = "n"  # An underscore would make the topic a hidden one.


def to_ros2_topic(topic: str) -> str:
    """Return `topic` without empty tokens, with "_" for each invalid character, and with "n" before a leading digit."""
    tokens = [re.sub("[^A-Za-z0-9_]", "_", token) for token in topic.split("/") if token]
    tokens = [_DIGIT_PREFIX + token if token[0].isdigit() else token for token in tokens]
    return ("/" if topic.startswith("/") else "") + "/".join(tokens or ["unnamed"])


class TopicNameAllocator:
    """Gives each pair of a topic and a type its own valid ROS 2 name, and logs each change.

    Args:
        reserved_topics: The input bag's topics, none of whose names is given to a different topic.
    """

    def __init__(self, reserved_topics: Iterable[str]) -> None:
        self._reserved_topics = set(reserved_topics)
        self._names: dict[tuple[str, str], str] = {}

    def assign_name(self, topic: str, msgtype: str) -> str:
        """Return the output name of `topic`. One that is in use gets the suffix _2, _3 and so on."""
        if (topic, msgtype) not in self._names:
            used_names = set(self._names.values()) | (self._reserved_topics - {topic})
            valid_name = to_ros2_topic(topic)
            candidates = (valid_name if number == 1 else f"{valid_name}_{number}" for number in count(1))
            name = next(candidate for candidate in candidates if candidate not in used_names)
            self._names[topic, msgtype] = name
            if valid_name != topic:
                log.warning("%s is not a valid ROS 2 topic name, so it is written as %s", topic, name)
            elif name != topic:
                log.warning("%s has several types, so its %s messages are written as %s", topic, msgtype, name)
        return self._names[topic, msgtype]
