"""Decides whether the restored images are better than the raw ones and than CLAHE's, and by which metrics."""

from typing import Literal, NamedTuple

Outcome = Literal["better", "no different", "worse"]


class _Criterion(NamedTuple):
    """The smallest difference in a metric that counts: `absolute`, plus `relative` times the baseline's value."""

    absolute: float = 0.0
    relative: float = 0.0
    higher_is_better: bool = True


# UIQM, UCIQE and the match count are excluded: they rise with contrast, even when tracking or colours get worse.
_CRITERIA = {
    "track_length": _Criterion(relative=0.05),
    "temporal_snr": _Criterion(absolute=0.5),
    "psnr": _Criterion(absolute=0.5),
    "ssim": _Criterion(absolute=0.01),
    "lpips": _Criterion(absolute=0.01, higher_is_better=False),
    "chart_error": _Criterion(absolute=1.0, higher_is_better=False),
}


class Verdict(NamedTuple):
    """The comparison of `restored` with one baseline: the overall `outcome`, and that of each metric."""

    outcome: Outcome
    metrics: dict[str, Outcome]


def _compare_values(restored: float, baseline: float, criterion: _Criterion) -> Outcome:
    gain = restored - baseline if criterion.higher_is_better else baseline - restored
    if abs(gain) <= criterion.absolute + criterion.relative * abs(baseline):
        return "no different"
    return "better" if gain > 0 else "worse"


def compare_scores(restored: dict[str, float], baseline: dict[str, float]) -> Verdict | None:
    """Compare two methods' summarised scores. A loss in any metric makes the outcome "worse".

    Returns:
        The verdict, or None if the scores include no metric that can decide it.
    """
    metrics = {
        name: _compare_values(restored[name], baseline[name], criterion)
        for name, criterion in _CRITERIA.items()
        if name in restored and name in baseline
    }
    if not metrics:
        return None
    if "worse" in metrics.values():
        return Verdict("worse", metrics)
    return Verdict("better" if "better" in metrics.values() else "no different", metrics)
