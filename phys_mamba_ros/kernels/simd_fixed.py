"""A SIMD vector of 16 int16 values for Numba. It has twice the lanes of a float vector in a register of AVX2 or NEON.

`+` and `-` saturate. `*` is a rounded Q15 product: one operand is a fraction, in units of 1 / `UNIT`. Integer scalars
are broadcast as they are, and float scalars are converted to Q15. Results are the same on every CPU.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from .simd import (
    CPU_FEATURES,
    build_rgb_interleave,
    build_shuffle,
    call_llvm_function,
    get_vector_pointer,
    register_operator,
)

FIXED_LANE_COUNT = 16
UNIT = 1 << 15
LEVEL = 1 << 7  # The value of one 8-bit level, in the results of `load_fixed_rgb`.
_LEVEL_BITS = 7
_WORDS, _DOUBLE_WORDS = (ir.VectorType(ir.IntType(bits), FIXED_LANE_COUNT) for bits in (16, 32))
_LANES = range(FIXED_LANE_COUNT)


class FixedVector(types.Type):
    """The Numba type of a vector of `FIXED_LANE_COUNT` int16 values."""


_VECTOR = FixedVector(name="FixedVector")


@register_model(FixedVector)
class _FixedVectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _WORDS)


def _to_vector(context: Any, builder: Any, value: Any, numba_type: Any) -> Any:
    if numba_type == _VECTOR:
        return value
    if isinstance(numba_type, types.Float):  # It must be at least -1. A fraction of 1 becomes UNIT - 1.
        scaled = call_llvm_function(builder, f"llvm.rint.f{numba_type.bitwidth}", builder.fmul(value, value.type(UNIT)))
        limit = value.type(UNIT - 1)
        value = builder.select(builder.fcmp_ordered("<", scaled, limit), scaled, limit)
    first = builder.insert_element(
        _WORDS(None), context.cast(builder, value, numba_type, types.int16), ir.IntType(32)(0)
    )
    return build_shuffle(builder, first, first, [0] * FIXED_LANE_COUNT)


def _lower_lanewise(build: Callable[..., Any]) -> Callable[..., Any]:
    """Return a Numba code generator that calls `build(builder, *vectors)`, with scalars broadcast."""

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(arguments, signature.args, strict=True)
        return build(builder, *(_to_vector(context, builder, *pair) for pair in pairs))

    return generate_ir


def _define_binary(build: Callable[..., Any]) -> Any:
    @intrinsic
    def apply_binary(_: Any, left: Any, right: Any) -> Any:
        return _VECTOR(left, right), _lower_lanewise(build)

    return apply_binary


def _bind_llvm_function(name: str) -> Callable[..., Any]:
    return lambda builder, *vectors: call_llvm_function(builder, f"llvm.{name}.v{FIXED_LANE_COUNT}i16", *vectors)


def _build_rounded_shift(builder: Any, values: Any, bits: int) -> Any:
    """Divide 32-bit `values` by 2 ** `bits`, round half up, and narrow the result."""
    return builder.trunc(builder.lshr(builder.add(values, _DOUBLE_WORDS(1 << bits - 1)), _DOUBLE_WORDS(bits)), _WORDS)


def _build_product(builder: Any, left: Any, right: Any) -> Any:
    if "+avx2" in CPU_FEATURES:  # LLVM does not derive this instruction from the portable form.
        return call_llvm_function(builder, "llvm.x86.avx2.pmul.hr.sw", left, right)
    return _build_rounded_shift(builder, builder.mul(*(builder.sext(x, _DOUBLE_WORDS) for x in (left, right))), 15)


def _build_average(builder: Any, left: Any, right: Any) -> Any:
    if "+avx2" in CPU_FEATURES:  # LLVM can miss this instruction in nested averages.
        return call_llvm_function(builder, "llvm.x86.avx2.pavg.w", left, right)
    return _build_rounded_shift(builder, builder.add(*(builder.zext(x, _DOUBLE_WORDS) for x in (left, right))), 1)


def _build_magnitude(builder: Any, vector: Any) -> Any:
    return _bind_llvm_function("abs")(builder, vector, ir.IntType(1)(0))


register_operator(operator.add, _VECTOR, _lower_lanewise(_bind_llvm_function("sadd.sat")))
register_operator(operator.sub, _VECTOR, _lower_lanewise(_bind_llvm_function("ssub.sat")))
register_operator(operator.mul, _VECTOR, _lower_lanewise(_build_product))
select_min = _define_binary(_bind_llvm_function("smin"))
select_max = _define_binary(_bind_llvm_function("smax"))
# These two need operands that are not negative.
compute_average = _define_binary(_build_average)
compute_excess = _define_binary(_bind_llvm_function("usub.sat"))  # max(left - right, 0)
# The product must fit in 16 bits.
multiply_integers = _define_binary(lambda builder, left, right: builder.mul(left, right))


@intrinsic
def broadcast_fixed(_: Any, scalar: Any) -> Any:
    """A vector with `scalar` in every lane."""
    return _VECTOR(scalar), _lower_lanewise(lambda builder, vector: vector)


@intrinsic
def get_fixed_magnitude(_: Any, vector: Any) -> Any:
    """The magnitude of each lane, which must exceed -UNIT."""
    return _VECTOR(vector), _lower_lanewise(_build_magnitude)


@intrinsic
def clamp_magnitude(_: Any, vector: Any, limit: Any) -> Any:
    """Clamp each lane to [-`limit`, `limit`]."""

    def build(builder: Any, values: Any, limits: Any) -> Any:
        values = _bind_llvm_function("smin")(builder, values, limits)
        return _bind_llvm_function("smax")(builder, values, builder.sub(_WORDS(0), limits))

    return _VECTOR(vector, limit), _lower_lanewise(build)


def _define_permutation(order: list[int]) -> Any:
    """An intrinsic that selects the lanes `order` from two concatenated vectors."""
    return _define_binary(lambda builder, first, second: build_shuffle(builder, first, second, order))


_INTERLEAVED = [lane + offset for lane in _LANES for offset in (0, FIXED_LANE_COUNT)]
select_even_lanes = _define_permutation([2 * lane for lane in _LANES])
select_odd_lanes = _define_permutation([2 * lane + 1 for lane in _LANES])
interleave_low_halves = _define_permutation(_INTERLEAVED[:FIXED_LANE_COUNT])
interleave_high_halves = _define_permutation(_INTERLEAVED[FIXED_LANE_COUNT:])
join_low_halves = _define_permutation(_INTERLEAVED[:FIXED_LANE_COUNT:2] + _INTERLEAVED[1:FIXED_LANE_COUNT:2])


@intrinsic
def load_fixed(_: Any, array: Any, index: Any) -> Any:
    """Load a vector from `array.flat[index]` on. The array is contiguous int16. Bounds are not checked."""

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(get_vector_pointer(context, builder, signature, arguments, FIXED_LANE_COUNT), align=1)

    return _VECTOR(array, types.intp), generate_ir


@intrinsic
def store_fixed(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write a vector from `array.flat[index]` on."""

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = get_vector_pointer(context, builder, signature, arguments, FIXED_LANE_COUNT)
        builder.store(arguments[2], pointer, align=1)

    return types.void(array, types.intp, vector), generate_ir


@intrinsic
def load_fixed_rgb(_: Any, array: Any, index: Any) -> Any:
    """Read interleaved uint8 or uint16 pixels from `array.flat[index]` on, as three vectors from 0 to 255 LEVEL."""

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        length = 3 * FIXED_LANE_COUNT
        pixels = builder.load(get_vector_pointer(context, builder, signature, arguments, length), align=1)
        channels = [build_shuffle(builder, pixels, pixels, range(channel, length, 3)) for channel in range(3)]
        if array.dtype == types.uint8:
            channels = [builder.shl(builder.zext(channel, _WORDS), _WORDS(_LEVEL_BITS)) for channel in channels]
        else:
            channels = [builder.sub(channel, builder.lshr(channel, _WORDS(8))) for channel in channels]
            channels = [builder.lshr(channel, _WORDS(1)) for channel in channels]
        return context.make_tuple(builder, signature.return_type, channels)

    return types.UniTuple(_VECTOR, 3)(array, types.intp), generate_ir


@intrinsic
def store_fixed_rgb(_: Any, array: Any, index: Any, red: Any, green: Any, blue: Any) -> Any:
    """The inverse of `load_fixed_rgb`, for a uint16 array. Values are clamped to its range."""

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def convert_channel(values: Any) -> Any:
            values = _bind_llvm_function("smax")(builder, values, _WORDS(0))
            terms = builder.shl(values, _WORDS(1)), builder.lshr(values, _WORDS(_LEVEL_BITS))
            return _bind_llvm_function("uadd.sat")(builder, *terms)

        pixels = build_rgb_interleave(builder, *map(convert_channel, arguments[2:]))
        builder.store(pixels, get_vector_pointer(context, builder, signature, arguments, pixels.type.count), align=1)

    return types.void(array, types.intp, red, green, blue), generate_ir
