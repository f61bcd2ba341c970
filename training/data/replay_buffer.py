"""Reuses samples on the training device, since a GPU consumes them faster than CPU workers can render them."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

_CAPACITY = 512  # Loader batches.


class ReplayBuffer:
    """A ring buffer of the last loader batches, which must all have the same shapes.

    Args:
        reuse: The number of loader batches in one training batch, and so the mean number of uses of a sample.
    """

    def __init__(self, reuse: int) -> None:
        self._reuse = reuse
        self._batch_count = 0
        self._storage: list[Tensor | None] = []

    def sample_batch(self, fresh_batch: Any) -> Any:
        """Store `fresh_batch`, a tree of tensors, and return `reuse` random stored batches, concatenated."""
        leaves, structure = tree_flatten(fresh_batch)
        if not self._storage:
            self._storage = [None if leaf is None else leaf.new_empty(_CAPACITY, *leaf.shape) for leaf in leaves]
        slot = self._batch_count % _CAPACITY
        self._batch_count += 1
        slots = torch.randint(min(self._batch_count, _CAPACITY), (self._reuse,), device=leaves[0].device)
        sampled: list[Tensor | None] = []
        for stored, leaf in zip(self._storage, leaves, strict=True):
            if stored is not None:
                stored[slot] = leaf
            sampled.append(None if stored is None else stored.index_select(0, slots).flatten(0, 1))
        return tree_unflatten(sampled, structure)
