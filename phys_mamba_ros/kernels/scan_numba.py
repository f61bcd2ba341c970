"""The selective scan on the CPU. State is laid out (state, channel), so that channels vectorise."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import float32, int32, prange
from numba.extending import intrinsic
from numpy.typing import NDArray

from .jit import acquire_thread_pool, compile_kernel

Floats = NDArray[np.float32]
_CHANNEL_ALIGNMENT = 32  # Blocks are a multiple of this many channels: one unrolled AVX2 loop.


@intrinsic
def _as_float(_: Any, bits: Any) -> Any:
    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(builder.trunc(arguments[0], ir.IntType(32)), ir.FloatType())

    return float32(bits), generate_ir


@compile_kernel(inline="always")
def _compute_exp(x: Any) -> Any:
    """Approximate exp(x) for x <= 0, to 2e-7. A call to libm would stop the loop from vectorising."""
    power = max(x * float32(1.4426950408889634), float32(-60))  # The floor avoids denormals.
    exponent = np.floor(power + float32(0.5))
    f = power - exponent
    p = float32(1.3400432e-3) * f + float32(9.6760365e-3)
    p = p * f + float32(5.5503272e-2)
    p = p * f + float32(2.4022107e-1)
    p = p * f + float32(6.9314719e-1)
    return (p * f + float32(1)) * _as_float((int32(exponent) + 127) << 23)


@compile_kernel(is_relaxed=True)
def _scan_sequence(
    u: Floats, delta: Floats, A: Floats, B: Floats, C: Floats, y: Floats, b: int, start: int, stop: int
) -> None:
    """Scan channels `start` to `stop` of sequence `b`."""
    rates = np.ascontiguousarray(A[start:stop].T)
    h = np.zeros(rates.shape, np.float32)
    for t in range(u.shape[1]):
        ut, dt, yt = u[b, t, start:stop], delta[b, t, start:stop], y[b, t, start:stop]
        yt[:] = 0
        for n in range(len(rates)):
            bn, cn = B[b, t, n], C[b, t, n]
            for c in range(stop - start):
                state = _compute_exp(dt[c] * rates[n, c]) * h[n, c] + dt[c] * ut[c] * bn
                h[n, c] = state
                yt[c] += cn * state


@compile_kernel(is_relaxed=True, parallel=True)
def _scan_forward(u: Floats, delta: Floats, A: Floats, B: Floats, C: Floats, y: Floats, block_size: int) -> None:
    batch, _, channels = u.shape
    block_count = -(-channels // block_size)
    for job in prange(batch * block_count):
        b, block_index = divmod(np.int64(job), block_count)
        _scan_sequence(u, delta, A, B, C, y, b, block_index * block_size, min((block_index + 1) * block_size, channels))


@compile_kernel(is_relaxed=True, parallel=True)
def _scan_backward(
    u: Floats, delta: Floats, A: Floats, B: Floats, C: Floats, dy: Floats, block_size: int
) -> tuple[Floats, Floats, Floats, Floats, Floats]:
    batch, length, channels = u.shape
    block_count = -(-channels // block_size)
    state_count = A.shape[1]
    du = np.zeros(u.shape, np.float32)
    ddelta = np.zeros(u.shape, np.float32)
    dA = np.zeros((batch, channels, state_count), np.float32)
    dB = np.empty((block_count, batch, length, state_count), np.float32)
    dC = np.empty((block_count, batch, length, state_count), np.float32)
    for job in prange(batch * block_count):
        b = job // block_count
        block_index = job % block_count
        start = block_index * block_size
        stop = min(start + block_size, channels)
        width = stop - start
        h = np.zeros((length + 1, width), np.float32)
        decay = np.empty((length, width), np.float32)
        for n in range(state_count):  # One state at a time, so that its history stays in cache.
            rate = np.ascontiguousarray(A[start:stop, n])
            for t in range(length):
                ut, dt, gt = u[b, t, start:stop], delta[b, t, start:stop], dy[b, t, start:stop]
                previous_state, next_state = h[t], h[t + 1]
                step_decay = decay[t]
                bn = B[b, t, n]
                total = float32(0)
                for c in range(width):
                    step_decay[c] = _compute_exp(dt[c] * rate[c])
                    next_state[c] = step_decay[c] * previous_state[c] + dt[c] * ut[c] * bn
                    total += gt[c] * next_state[c]
                dC[block_index, b, t, n] = total
            dh = np.zeros(width, np.float32)
            drate = np.zeros(width, np.float32)
            for t in range(length - 1, -1, -1):
                ut, dt, gt = u[b, t, start:stop], delta[b, t, start:stop], dy[b, t, start:stop]
                dut, ddt = du[b, t, start:stop], ddelta[b, t, start:stop]
                previous_state = h[t]
                step_decay = decay[t]
                bn, cn = B[b, t, n], C[b, t, n]
                total = float32(0)
                for c in range(width):
                    g = dh[c] + gt[c] * cn
                    dh[c] = g * step_decay[c]
                    log_decay_gradient = dh[c] * previous_state[c]
                    drate[c] += log_decay_gradient * dt[c]
                    ddt[c] += log_decay_gradient * rate[c] + g * ut[c] * bn
                    dut[c] += g * dt[c] * bn
                    total += g * dt[c] * ut[c]
                dB[block_index, b, t, n] = total
            dA[b, start:stop, n] = drate
    return du, ddelta, dA, dB, dC


def _compute_block_size(u: Floats, thread_count: int) -> int:
    """Return the channel count of each block: all of them, unless the batch alone leaves threads idle."""
    batch, _, channels = u.shape
    block_count = -(-thread_count // batch)
    return -(-channels // (block_count * _CHANNEL_ALIGNMENT)) * _CHANNEL_ALIGNMENT


def scan_single_threaded(u: Floats, delta: Floats, A: Floats, B: Floats, C: Floats, y: Floats) -> None:
    """Run `forward` into `y` on this thread, for a batch of one that is too short to parallelise."""
    _scan_sequence(u, delta, A, B, C, y, 0, 0, u.shape[2])


def forward(u: Floats, *other_inputs: Floats) -> Floats:
    """See `reference.selective_scan`."""
    y = np.empty_like(u)
    with acquire_thread_pool() as thread_count:
        _scan_forward(u, *other_inputs, y, _compute_block_size(u, thread_count))
    return y


def backward(u: Floats, *other_inputs: Floats) -> tuple[Floats, ...]:
    """Return each input's gradient from the inputs and dy. Those of A, B and C need a sum over their first axis."""
    with acquire_thread_pool() as thread_count:
        return _scan_backward(u, *other_inputs, _compute_block_size(u, thread_count))
