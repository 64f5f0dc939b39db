"""PLDA's proportion estimator, ``E`` in Eq. 2: from N×C pooled features to α's logits, N×C."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_BATCH_SIZE = 32  # per set, as in the authors' code
_MIN_SAMPLES = 4  # with fewer distinct samples, no gradient passes through the statistics


class AuthorsEstimator(nn.Module):
    """Three hidden layers with BatchNorm, and two linear ones, as in the authors' code.

    Pooled features share a large mean. BatchNorm removes it, so that α depends on the sample.
    """

    recent: Tensor  # for the target and for the source, the latest samples, newest first
    recent_count: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = max(channels // 2, 1)
        self.layers = nn.Sequential()
        for width in (channels, hidden, hidden):
            self.layers.extend([nn.Linear(width, hidden), nn.BatchNorm1d(hidden), nn.LeakyReLU()])
        self.layers.extend([nn.Linear(hidden, channels), nn.Linear(channels, channels)])
        self.register_buffer("recent", torch.zeros(2, _BATCH_SIZE, channels))
        self.register_buffer("recent_count", torch.zeros(2, dtype=torch.long))

    def forward(self, pooled: Tensor) -> Tensor:
        """Normalises by the running statistics, so no sample's α depends on its batch."""
        for layer in self.layers:
            if isinstance(layer, nn.BatchNorm1d):
                statistics = layer.running_mean, layer.running_var
                pooled = F.batch_norm(pooled, *statistics, layer.weight, layer.bias, eps=layer.eps)
            else:
                pooled = layer(pooled)
        return pooled

    def forward_train(self, pooled: Tensor, is_source: bool) -> Tensor:
        """Normalises one set's samples by their own statistics, and updates the running ones.

        Two samples alone would each normalise to ±1. So a small batch is padded to 32 with
        the set's most recent samples.
        """
        if not (self.training and len(pooled)):
            return self(pooled)
        recent, count = self.recent[int(is_source)], self.recent_count[int(is_source)]
        distinct_count = count + len(pooled)
        indices = torch.arange(max(len(pooled), _BATCH_SIZE), device=pooled.device)
        batch = torch.cat([pooled, recent])[indices % distinct_count]
        recent.copy_(batch[:_BATCH_SIZE])
        count.copy_(distinct_count.clamp(max=_BATCH_SIZE))
        logits = self.layers(batch)[: len(pooled)]
        return logits.where(distinct_count >= _MIN_SAMPLES, logits.detach())


class PlainEstimator(nn.Sequential):
    """Four linear layers, as in the paper's figure. Its mask collapses to fixed channels."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = max(channels // 2, 1)
        for width in (channels, hidden, hidden):
            self.extend([nn.Linear(width, hidden), nn.LeakyReLU()])
        self.append(nn.Linear(hidden, channels))

    def forward_train(self, pooled: Tensor, is_source: bool) -> Tensor:
        return self(pooled)


ESTIMATORS: dict[str, type[AuthorsEstimator | PlainEstimator]] = {
    "authors": AuthorsEstimator,
    "plain": PlainEstimator,
}
