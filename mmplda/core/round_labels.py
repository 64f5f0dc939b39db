"""The pseudo-labels of CBST (Zou et al., ECCV 2018) and CRST (Zou et al., ICCV 2019).

Scores and thresholds are logarithms. Confidences cluster near 1, where float32 cannot resolve them
but can resolve their logarithms.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

_KEY_BITS = 31  # a non-negative float32 sorts like its bit pattern
_MAX_CELLS = 2**22
_TOLERANCE = 5e-4  # the fraction of a class's samples that may be kept beyond its portion


def compute_log_probabilities(logits: Tensor) -> Tensor:
    """Returns ``log_softmax`` over dimension 1, accurate also for a probability near 1."""
    max_logits, index = logits.float().max(1, keepdim=True)
    shifted = logits - max_logits
    return shifted - shifted.exp().scatter_(1, index, 0).sum(1, keepdim=True).log1p()


def _compute_log_ratios(log_scores: Tensor, log_thresholds: Tensor) -> Tensor:
    return log_scores - log_thresholds.view(-1, *[1] * (log_scores.dim() - 2))


def compute_hard_labels(log_scores: Tensor, log_thresholds: Tensor) -> tuple[Tensor, Tensor]:
    """Returns CBST's labels, the classes with the largest ``p / λ``, and whether it reaches 1.

    Args:
        log_scores: N×K or N×K×H×W.
        log_thresholds: K.
    """
    max_ratios, labels = _compute_log_ratios(log_scores, log_thresholds).max(1)
    return labels, max_ratios >= 0


def compute_soft_labels(
    log_scores: Tensor, log_thresholds: Tensor, alpha: float
) -> tuple[Tensor, Tensor]:
    """Returns LRENT's probabilities, proportional to ``(p / λ) ^ (1 / α)``, and a keep mask.

    A label is kept if it lowers the objective, whose minimum is ``-α log Σ (p / λ) ^ (1 / α)``.
    """
    powers = _compute_log_ratios(log_scores, log_thresholds) / alpha
    log_labels = compute_log_probabilities(powers)
    return log_labels.exp(), powers.amax(1) >= log_labels.amax(1)


def _compute_sort_keys(log_scores: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each sample's class, and an integer key that increases as its confidence falls."""
    max_scores, classes = log_scores.float().max(1)
    return classes.flatten(), max_scores.abs().view(torch.int32).flatten().long()


def find_thresholds(
    stream: Callable[[], Iterable[Tensor]],
    num_classes: int,
    portion: float,
    class_balanced: bool = True,
    all_reduce: Callable[[Tensor], object] = lambda counts: None,
    device: torch.device | str = "cpu",
) -> Tensor:
    """Returns log λ for each class: the score at rank ``floor(portion × count)`` from the top.

    Memory does not grow with the data: a pass narrows each threshold to one histogram bin, and the
    whole bin is kept. If that keeps over 0.05% of a class too much, another pass splits the bin.
    At rank 0, λ is 1.

    Args:
        stream: Starts a pass over the data, as batches of N×K or N×K×H×W log-scores.
        class_balanced: Rank among the samples predicted as each class (CBST), not among all.
        all_reduce: Sums a histogram in place over the processes, each of which streams its shard.
        device: The device of the batches.

    Example:
        >>> log_thresholds = find_thresholds(lambda: log_scores.split(64), 19, portion=0.2)
    """
    groups = num_classes if class_balanced else 1
    prefixes = torch.zeros(groups, dtype=torch.long, device=device)
    above = torch.zeros_like(prefixes)  # samples more confident than the prefix's range
    totals, remaining_bits = None, _KEY_BITS
    while remaining_bits:
        bits = min(remaining_bits, max((_MAX_CELLS // groups).bit_length() - 1, 1))
        remaining_bits -= bits
        counts = torch.zeros(groups, 2**bits, dtype=torch.long, device=device)
        for log_scores in stream():
            classes, keys = _compute_sort_keys(log_scores)
            rows = classes % groups
            bins = (keys >> remaining_bits) - (prefixes[rows] << bits)
            in_range = (bins >= 0) & (bins < 2**bits)
            counts.view(-1).index_add_(0, (rows << bits) + bins * in_range, in_range.long())
        all_reduce(counts)
        totals = counts.sum(1) if totals is None else totals
        # On the CPU, as Apple's GPUs have no float64. 0.29 × 100 is below 29 in floats.
        ranks = (portion * totals.cpu().double() + 1e-6).long().to(device)

        cumulative = above[:, None] + counts.cumsum(1)
        bin_indices = torch.searchsorted(cumulative, ranks[:, None]).clamp(max=2**bits - 1)
        kept = cumulative.gather(1, bin_indices)[:, 0]
        above = kept - counts.gather(1, bin_indices)[:, 0]
        prefixes = (prefixes << bits) + bin_indices[:, 0]
        if ((kept - ranks <= _TOLERANCE * totals) | (ranks == 0)).all():
            break
    last_keys = ((prefixes + 1) << remaining_bits) - 1
    return -last_keys.int().view(torch.float32).masked_fill(ranks == 0, 0).expand(num_classes)
