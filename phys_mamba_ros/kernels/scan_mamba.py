"""An adapter from this package's tensor layout to mamba-ssm's selective scan."""

from collections.abc import Callable

from torch import Tensor


def selective_scan(
    upstream: Callable[..., Tensor], u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor
) -> Tensor:
    """See `reference.selective_scan`. `upstream` is `selective_scan_fn`, which needs time last and one dtype."""
    u, delta, B, C = (tensor.to(u.dtype).mT for tensor in (u, delta, B, C))
    return upstream(u, delta, A.float(), B, C).mT
