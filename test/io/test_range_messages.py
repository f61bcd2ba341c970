import numpy as np
import pytest
from helpers import message_builders
from helpers.survey_images import make_range_message

from phys_mamba_ros import PhysMambaError
from phys_mamba_ros.io.bags import type_conversion
from phys_mamba_ros.io.bags.bag_reader import BagReader
from phys_mamba_ros.io.ros_messages.image_messages import COMPRESSED_IMAGE_MSGTYPE, IMAGE_MSGTYPE, deserialize_message
from phys_mamba_ros.io.ros_messages.range_messages import RANGE_MSGTYPE, RangeBuffer

DEPTH = np.arange(1, 25).reshape(4, 6)


def create_range_buffer(msgtype, *messages):
    buffer = RangeBuffer()
    for data in messages:
        buffer.add_message(deserialize_message(data, msgtype)[1])
    return buffer


@pytest.mark.parametrize("encoding, dtype", [("16UC1", "u2"), ("32FC1", "f4")])
@pytest.mark.parametrize("is_bigendian", [False, True])
def test_depth_images_with_padded_rows_are_decoded(encoding, dtype, is_bigendian):
    buffer = create_range_buffer(
        IMAGE_MSGTYPE,
        message_builders.make_raw_image(DEPTH.astype(dtype), encoding, row_padding=3, is_bigendian=is_bigendian),
    )
    assert np.array_equal(buffer.find_nearest(1.1).values, DEPTH)
    assert buffer.find_nearest(2.1) is None


def test_altitude_weight_decays_without_bottom_lock():
    buffer = create_range_buffer(RANGE_MSGTYPE, *map(make_range_message, (4, 2, np.inf, np.nan, 0, 99), range(6)))
    assert [buffer.find_nearest(stamp) for stamp in (0.2, 1, 2, 3, 4)] == [(4, 1), (2, 1), (2, 1), (2, 0.5), None]


@pytest.mark.parametrize(
    "msgtype, data, expected_error",
    [
        (IMAGE_MSGTYPE, message_builders.make_raw_image(message_builders.SCENE_IMAGE), "16UC1 or 32FC1"),
        (
            IMAGE_MSGTYPE,
            message_builders.make_raw_image(DEPTH.astype("f4"), "32FC1", height=9),
            "data has 96 bytes; expected 216",
        ),
        (
            COMPRESSED_IMAGE_MSGTYPE,
            message_builders.make_compressed_image(message_builders.encode_image_file(message_builders.SCENE_IMAGE)),
            "compressedDepth",
        ),
    ],
    ids=["colour", "short", "jpeg"],
)
def test_non_depth_messages_are_rejected(msgtype, data, expected_error):
    with pytest.raises(PhysMambaError, match=expected_error):
        create_range_buffer(msgtype, data)


def test_real_compressed_depth_matches_its_raw_form(data_directory):
    def iter_depth_images(name):
        with BagReader(data_directory / "bags/ctu-vras" / name) as bag:
            for connection, _, message, *_ in bag.iter_messages():
                if "depth" in connection.topic.lower() and connection.msgtype in (
                    IMAGE_MSGTYPE,
                    COMPRESSED_IMAGE_MSGTYPE,
                ):
                    cdr = type_conversion.get_cdr_converter(
                        connection, type_conversion.get_connection_typestore(connection)
                    )(message)
                    stamp = deserialize_message(cdr, connection.msgtype)[0].stamp_s
                    yield (
                        stamp,
                        np.nan_to_num(
                            create_range_buffer(connection.msgtype, cdr).find_nearest(stamp).values, posinf=0
                        ),
                    )

    raw = dict(iter_depth_images("raw.bag"))
    compared_count = 0
    for stamp, depth in iter_depth_images("compressedDepth.bag"):
        if (depth > 0).any():
            compared_count += 1
        assert np.allclose(depth[depth > 0], raw[stamp][depth > 0], rtol=0.01)
    assert compared_count
