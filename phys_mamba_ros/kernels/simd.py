"""A SIMD float vector type for Numba, for loops with more arrays than its auto-vectoriser supports.

Vectors add, subtract, multiply and divide with each other and with scalars. LLVM maps them to AVX or NEON.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, config
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

CPU_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
LANE_COUNT = 16 if "+avx512f" in CPU_FEATURES else 8  # One register of AVX-512 or AVX, or two of NEON.
_FLOAT_VECTOR = ir.VectorType(ir.FloatType(), LANE_COUNT)
# The arguments of llvm.prefetch.
_PREFETCH_READ = 0
_PREFETCH_LOCALITY = 2
_PREFETCH_DATA_CACHE = 1


class Vector(types.Type):
    """The Numba type of a vector of `LANE_COUNT` float32 values."""


_VECTOR = Vector(name="Vector")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOAT_VECTOR)


def _to_vectors(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    """Convert `arguments` to vectors, broadcasting scalars to every lane."""

    def expand_scalar(value: Any, numba_type: Any) -> Any:
        first = builder.insert_element(
            _FLOAT_VECTOR(None), context.cast(builder, value, numba_type, types.float32), ir.IntType(32)(0)
        )
        return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANE_COUNT)(None))

    pairs = zip(arguments, signature.args, strict=True)
    return [value if numba_type == _VECTOR else expand_scalar(value, numba_type) for value, numba_type in pairs]


def get_vector_pointer(context: Any, builder: Any, signature: Any, arguments: Any, length: int) -> Any:
    """Return a pointer to `array.flat[index:]`, typed as a vector of `length` elements."""
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    lanes = ir.VectorType(context.get_data_type(signature.args[0].dtype), length)
    return builder.bitcast(builder.gep(data, [arguments[1]]), lanes.as_pointer())


def build_shuffle(builder: Any, first: Any, second: Any, order: Sequence[int]) -> Any:
    """Select the lanes `order` from two concatenated vectors."""
    return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), len(order))(list(order)))


def build_rgb_interleave(builder: Any, red: Any, green: Any, blue: Any) -> Any:
    """Interleave three vectors into one."""
    count = red.type.count
    red_green = build_shuffle(builder, red, green, range(2 * count))
    blues = build_shuffle(builder, blue, blue, range(2 * count))
    return build_shuffle(builder, red_green, blues, [c * count + x for x in range(count) for c in range(3)])


def call_llvm_function(builder: Any, name: str, *arguments: Any) -> Any:
    """Call the LLVM intrinsic `name`, whose result has the type of its first argument."""
    function_type = ir.FunctionType(arguments[0].type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


@intrinsic
def load_vector(_: Any, array: Any, index: Any) -> Any:
    """Load `LANE_COUNT` values from `index` of a contiguous float32 or integer array. Bounds are not checked."""

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = builder.load(get_vector_pointer(context, builder, signature, arguments, LANE_COUNT), align=1)
        if array.dtype == types.float32:
            return values
        return (builder.sitofp if array.dtype.signed else builder.uitofp)(values, _FLOAT_VECTOR)

    return _VECTOR(array, types.intp), generate_ir


@intrinsic
def store_rgb(_: Any, array: Any, index: Any, red: Any, green: Any, blue: Any) -> Any:
    """Write interleaved integers from `array.flat[index]` on. Fractions are truncated, and the values must fit."""

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        words, levels = (ir.VectorType(ir.IntType(bits), LANE_COUNT) for bits in (32, array.dtype.bitwidth))
        channels = (builder.trunc(builder.fptosi(colour, words), levels) for colour in arguments[2:])
        pixels = build_rgb_interleave(builder, *channels)
        builder.store(pixels, get_vector_pointer(context, builder, signature, arguments, 3 * LANE_COUNT), align=1)

    return types.void(array, types.intp, red, green, blue), generate_ir


@intrinsic
def fetch_cache_line(_: Any, array: Any, index: Any) -> Any:
    """Prefetch `array.flat[index]` into the cache."""

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        byte_pointer = ir.IntType(8).as_pointer()
        int32 = ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [byte_pointer, int32, int32, int32])
        address = builder.bitcast(get_vector_pointer(context, builder, signature, arguments, 1), byte_pointer)
        prefetch = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(prefetch, [address, int32(_PREFETCH_READ), int32(_PREFETCH_LOCALITY), int32(_PREFETCH_DATA_CACHE)])

    return types.void(array, types.intp), generate_ir


def _build_selection(builder: Any, comparison: str, first: Any, second: Any) -> Any:
    """Take each lane from `first` if `comparison` holds, and otherwise from `second`."""
    return builder.select(builder.fcmp_ordered(comparison, first, second), first, second)


@intrinsic
def clamp_vector(_: Any, vector: Any, low: Any, high: Any) -> Any:
    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value, minimum, maximum = _to_vectors(context, builder, signature, arguments)
        value = _build_selection(builder, ">", value, minimum)
        return _build_selection(builder, "<", value, maximum)

    return _VECTOR(vector, low, high), generate_ir


def _define_selection(comparison: str) -> Any:
    """An intrinsic for `_build_selection`."""

    @intrinsic
    def select(_: Any, first: Any, second: Any) -> Any:
        def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return _build_selection(builder, comparison, *_to_vectors(context, builder, signature, arguments))

        return _VECTOR(first, second), generate_ir

    return select


select_greater = _define_selection(">")
select_lesser = _define_selection("<")


@intrinsic
def has_lane_above(_: Any, vector: Any, threshold: Any) -> Any:
    """Whether any lane is greater than `threshold`."""

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        is_above = builder.fcmp_ordered(">", *_to_vectors(context, builder, signature, arguments))
        bits = builder.bitcast(is_above, ir.IntType(LANE_COUNT))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(vector, threshold), generate_ir


def _call_unary(builder: Any, name: str, vector: Any) -> Any:
    """Call the element-wise LLVM intrinsic `name`."""
    return call_llvm_function(builder, f"llvm.{name}.v{LANE_COUNT}f32", vector)


@intrinsic
def store_vector(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write `array.flat[index : index + LANE_COUNT]`. For an integer array, values are rounded and must be in range."""

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values = arguments[2]
        if array.dtype != types.float32:
            words, elements = (ir.VectorType(ir.IntType(bits), LANE_COUNT) for bits in (32, array.dtype.bitwidth))
            values = builder.trunc(builder.fptosi(_call_unary(builder, "rint", values), words), elements)
        builder.store(values, get_vector_pointer(context, builder, signature, arguments, LANE_COUNT), align=1)

    return types.void(array, types.intp, vector), generate_ir


@intrinsic
def load_rgb(_: Any, array: Any, index: Any) -> Any:
    """Read interleaved unsigned integers from `array.flat[index]` on, as red, green and blue vectors."""

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pixels = builder.load(get_vector_pointer(context, builder, signature, arguments, 3 * LANE_COUNT), align=1)
        channels = (build_shuffle(builder, pixels, pixels, range(channel, 3 * LANE_COUNT, 3)) for channel in range(3))
        return context.make_tuple(builder, signature.return_type, [builder.uitofp(c, _FLOAT_VECTOR) for c in channels])

    return types.UniTuple(_VECTOR, 3)(array, types.intp), generate_ir


@intrinsic
def broadcast_scalar(_: Any, scalar: Any) -> Any:
    """A vector with `scalar` in every lane."""
    return _VECTOR(scalar), lambda *arguments: _to_vectors(*arguments)[0]


@intrinsic
def get_magnitude(_: Any, vector: Any) -> Any:
    """The magnitude of each lane."""
    return _VECTOR(vector), lambda context, builder, signature, arguments: _call_unary(builder, "fabs", arguments[0])


@intrinsic
def sum_lanes(_: Any, vector: Any) -> Any:
    """The sum of all lanes, as a float32."""

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sums = arguments[0]
        while half := sums.type.count // 2:
            sums = builder.fadd(
                *(build_shuffle(builder, sums, sums, range(start, start + half)) for start in (0, half))
            )
        return builder.extract_element(sums, ir.IntType(32)(0))

    return types.float32(vector), generate_ir


def _define_permutation(order: list[int]) -> Any:
    """An intrinsic that reorders the lanes of two vectors, and returns two vectors."""

    @intrinsic
    def permute(_: Any, first: Any, second: Any) -> Any:
        def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            halves = [
                build_shuffle(builder, arguments[0], arguments[1], half)
                for half in (order[:LANE_COUNT], order[LANE_COUNT:])
            ]
            return context.make_tuple(builder, signature.return_type, halves)

        return types.UniTuple(_VECTOR, 2)(first, second), generate_ir

    return permute


# From 2 * LANE_COUNT consecutive values to the even and the odd ones, and back.
deinterleave_lanes = _define_permutation([*range(0, 2 * LANE_COUNT, 2), *range(1, 2 * LANE_COUNT, 2)])
interleave_lanes = _define_permutation([lane + offset for lane in range(LANE_COUNT) for offset in (0, LANE_COUNT)])


def register_operator(operation: Any, vector_type: Any, generate_ir: Callable[..., Any]) -> None:
    """Define a binary operator for two vectors, and for a vector and a scalar. An `overload` compiles more slowly."""

    @type_callable(operation)
    def create_typer(_: Any) -> Any:
        return lambda left, right: vector_type if vector_type in (left, right) else None

    vector_class = type(vector_type)
    for operands in (vector_class, vector_class), (vector_class, types.Number), (types.Number, vector_class):
        lower_builtin(operation, *operands)(generate_ir)


def _is_product(value: Any) -> bool:
    return getattr(value, "opname", None) == "fmul"


def _lower_instruction(instruction: str) -> Callable[..., Any]:
    """Return an operator's code generator. It fuses `a * b + c` itself, since LLVM's choice would vary by caller."""

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        left, right = _to_vectors(context, builder, signature, arguments)
        if instruction in ("fadd", "fsub"):
            apply_sign = builder.fneg if instruction == "fsub" else lambda value: value
            name = f"llvm.fmuladd.v{LANE_COUNT}f32"
            if _is_product(right):
                return call_llvm_function(builder, name, apply_sign(right.operands[0]), right.operands[1], left)
            if _is_product(left):
                return call_llvm_function(builder, name, *left.operands, apply_sign(right))
        return getattr(builder, instruction)(left, right)

    return generate_ir


register_operator(operator.add, _VECTOR, _lower_instruction("fadd"))
register_operator(operator.sub, _VECTOR, _lower_instruction("fsub"))
register_operator(operator.mul, _VECTOR, _lower_instruction("fmul"))
register_operator(operator.truediv, _VECTOR, _lower_instruction("fdiv"))
