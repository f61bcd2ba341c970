"""The selective scan on CUDA. Each Triton program scans a block of channels, one chunk of the sequence at a time."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_CHUNK_LENGTH = 32
_TILE_SIZE = 64  # Channels x states in one program.


@triton.jit
def _compose_steps(
    decay1: tl.tensor, state1: tl.tensor, decay2: tl.tensor, state2: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return decay1 * decay2, decay2 * state1 + state2


@triton.jit
def _load_tile(pointer: tl.tensor, rows: tl.tensor, row_count: int, columns: tl.tensor, column_count: int) -> tl.tensor:
    """Load a tile of a row-major matrix, in FP32, with zeros beyond its edges."""
    in_bounds = (rows[:, None] < row_count) & (columns[None, :] < column_count)
    return tl.load(pointer + rows[:, None] * column_count + columns[None, :], in_bounds, 0.0).to(tl.float32)


@triton.jit
def _store_tile(
    pointer: tl.tensor, rows: tl.tensor, row_count: int, columns: tl.tensor, column_count: int, values: tl.tensor
) -> None:
    in_bounds = (rows[:, None] < row_count) & (columns[None, :] < column_count)
    tl.store(pointer + rows[:, None] * column_count + columns[None, :], values, in_bounds)


@triton.jit
def _compute_states(u: tl.tensor, delta: tl.tensor, a: tl.tensor, b: tl.tensor, start: tl.tensor) -> tl.tensor:
    """Compute a chunk's (time, channel, state) states from the initial state `start`."""
    drive = (delta * u)[:, :, None] * b[:, None, :]
    decay, h = tl.associative_scan((tl.exp(delta[:, :, None] * a[None, :, :]), drive), 0, _compose_steps)
    return h + decay * start[None, :, :]


@triton.jit
def _select_last_state(values: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, CHUNK)[:, None, None] == CHUNK - 1, values, 0.0), 0)


@triton.jit
def scan_forward_kernel(
    U: tl.tensor, Delta: tl.tensor, A: tl.tensor, B: tl.tensor, C: tl.tensor, Y: tl.tensor, Starts: tl.tensor,
    length: int, channels: int, states: int,
    CHUNK: tl.constexpr, CHANNELS: tl.constexpr, STATES: tl.constexpr, KEEP_STARTS: tl.constexpr,
) -> None:  # fmt: skip
    batch = tl.program_id(0).to(tl.int64)
    c = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    n = tl.arange(0, STATES)
    channel_offset = batch * length * channels
    state_offset = batch * length * states
    chunk_count = tl.cdiv(length, CHUNK)
    a = _load_tile(A, c, channels, n, states)
    start = tl.zeros((CHANNELS, STATES), tl.float32)
    for chunk in range(chunk_count):
        t = chunk * CHUNK + tl.arange(0, CHUNK)
        u = _load_tile(U + channel_offset, t, length, c, channels)
        delta = _load_tile(Delta + channel_offset, t, length, c, channels)
        h = _compute_states(u, delta, a, _load_tile(B + state_offset, t, length, n, states), start)
        y = tl.sum(h * _load_tile(C + state_offset, t, length, n, states)[:, None, :], 2)
        _store_tile(Y + channel_offset, t, length, c, channels, y)
        start = _select_last_state(h, CHUNK)
        if KEEP_STARTS:  # Storing `start` as it enters the loop, not as it leaves, crashes Triton 3.3's compiler.
            _store_tile(
                Starts + (batch * (chunk_count + 1) + chunk + 1) * channels * states, c, channels, n, states, start
            )


@triton.jit
def scan_backward_kernel(
    U: tl.tensor, Delta: tl.tensor, A: tl.tensor, B: tl.tensor, C: tl.tensor, DY: tl.tensor, Starts: tl.tensor,
    DU: tl.tensor, DDelta: tl.tensor, DA: tl.tensor, DB: tl.tensor, DC: tl.tensor,
    length: int, channels: int, states: int,
    CHUNK: tl.constexpr, CHANNELS: tl.constexpr, STATES: tl.constexpr,
) -> None:  # fmt: skip
    batch = tl.program_id(0).to(tl.int64)
    c = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    n = tl.arange(0, STATES)
    channel_offset = batch * length * channels
    state_offset = batch * length * states
    chunk_count = tl.cdiv(length, CHUNK)
    a = _load_tile(A, c, channels, n, states)
    da = tl.zeros((CHANNELS, STATES), tl.float32)
    next_chunk_dh = tl.zeros((CHANNELS, STATES), tl.float32)
    for iteration in range(chunk_count):
        chunk = chunk_count - 1 - iteration
        t = chunk * CHUNK + tl.arange(0, CHUNK)
        u = _load_tile(U + channel_offset, t, length, c, channels)
        delta = _load_tile(Delta + channel_offset, t, length, c, channels)
        b = _load_tile(B + state_offset, t, length, n, states)
        dy = _load_tile(DY + channel_offset, t, length, c, channels)
        start = _load_tile(Starts + (batch * (chunk_count + 1) + chunk) * channels * states, c, channels, n, states)
        h = _compute_states(u, delta, a, b, start)

        # The gradient of the state obeys the same recurrence, backwards in time.
        next_decay = tl.exp(_load_tile(Delta + channel_offset, t + 1, length, c, channels)[:, :, None] * a[None, :, :])
        drive = dy[:, :, None] * _load_tile(C + state_offset, t, length, n, states)[:, None, :]
        decay, dh = tl.associative_scan((next_decay, drive), 0, _compose_steps, reverse=True)
        dh += decay * next_chunk_dh[None, :, :]
        next_chunk_dh = tl.sum(tl.where(tl.arange(0, CHUNK)[:, None, None] == 0, dh, 0.0), 0)

        log_decay_gradient = dh * (h - (delta * u)[:, :, None] * b[:, None, :])
        drive_gradient = tl.sum(dh * b[:, None, :], 2)
        da += tl.sum(log_decay_gradient * delta[:, :, None], 0)
        _store_tile(DU + channel_offset, t, length, c, channels, drive_gradient * delta)
        _store_tile(
            DDelta + channel_offset,
            t,
            length,
            c,
            channels,
            drive_gradient * u + tl.sum(log_decay_gradient * a[None, :, :], 2),
        )
        offsets = state_offset + t[:, None] * states + n[None, :]
        in_bounds = (t[:, None] < length) & (n[None, :] < states)
        tl.atomic_add(DB + offsets, tl.sum(dh * (delta * u)[:, :, None], 1), in_bounds, sem="relaxed")
        tl.atomic_add(DC + offsets, tl.sum(h * dy[:, :, None], 1), in_bounds, sem="relaxed")
    _store_tile(DA + batch * channels * states, c, channels, n, states, da)


def _launch_kernel(kernel: triton.JITFunction, *tensors: Tensor, **options: bool) -> None:
    batch, length, channels = tensors[0].shape
    states = tensors[2].shape[1]
    padded_state_count = triton.next_power_of_2(states)
    channels_per_program = max(1, _TILE_SIZE // padded_state_count)
    with torch.cuda.device_of(tensors[0]):
        kernel[batch, triton.cdiv(channels, channels_per_program)](
            *(tensor.contiguous() for tensor in tensors),
            length,
            channels,
            states,
            _CHUNK_LENGTH,
            channels_per_program,
            padded_state_count,
            **options,
        )


def forward(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
    """See `reference.selective_scan`."""
    y = u.new_empty(u.shape)
    _launch_kernel(scan_forward_kernel, u, delta, A, B, C, y, y, KEEP_STARTS=False)
    return y


def backward(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, dy: Tensor) -> list[Tensor]:
    """Return each input's gradient. Those of A, B and C need a sum over their first axis."""
    batch, length, _ = u.shape
    starts = u.new_zeros((batch, triton.cdiv(length, _CHUNK_LENGTH) + 1, *A.shape), dtype=torch.float32)
    shapes = u.shape, u.shape, (batch, *A.shape), (1, *B.shape), (1, *C.shape)
    gradients = [starts.new_zeros(shape) for shape in shapes]
    _launch_kernel(
        scan_forward_kernel, u, delta, A, B, C, gradients[0], starts, KEEP_STARTS=True
    )  # Its y is overwritten.
    _launch_kernel(scan_backward_kernel, u, delta, A, B, C, dy, starts, *gradients)
    return gradients
