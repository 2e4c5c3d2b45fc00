import numpy as np
import pytest

from blockscale.evaluation.tallies import Distribution, Mean


@pytest.mark.parametrize("count", [2, 7, 30001])
def test_against_numpy(count):
    values = np.random.default_rng(count).lognormal(-4, 3, count).astype(np.float32)
    values[::5] = 0
    mean, distribution = Mean(), Distribution()
    for part in np.array_split(values, 2):
        mean.add(part)
        distribution.add(part)
    wide = values.astype(np.float64)
    assert (mean.value, mean.error) == pytest.approx((wide.mean(), wide.std(ddof=1) / count**0.5))
    for percent in 0, 50, 90, 99.9, 100:
        assert distribution.percentile(percent) == pytest.approx(np.percentile(wide, percent), rel=2**-12)
