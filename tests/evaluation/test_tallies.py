import numpy as np
import pytest
from scipy.stats import sem

from blockscale.evaluation.tallies import Distribution, Mean


@pytest.mark.parametrize("count", [2, 7, 30001])
def test_against_numpy(count):
    values = np.random.default_rng(count).lognormal(-4, 3, count).astype(np.float32)
    values[::5] = 0
    mean, distribution = Mean(), Distribution()
    for part in np.array_split(values, 2):
        mean.add(part, 0)
        distribution.add(part)
    wide = values.astype(np.float64)
    assert (mean.value, mean.error) == pytest.approx((wide.mean(), wide.std(ddof=1) / count**0.5))
    for percent in 0, 50, 90, 99.9, 100:
        assert distribution.percentile(percent) == pytest.approx(np.percentile(wide, percent), rel=2**-12)


def test_the_error_is_over_chunks_however_they_arrive():
    random, mean = np.random.default_rng(0), Mean()
    values = random.normal(size=(12, 1)) + random.normal(size=(12, 255))
    for chunk, own in enumerate(values):
        for part in np.array_split(own, 1 + chunk % 3):
            mean.add(part, chunk)
    assert mean.error == pytest.approx(sem(values.mean(axis=1)))


def test_the_error_of_unequal_chunks_is_the_spread_of_repeated_means():
    random, means = np.random.default_rng(0), [Mean() for _ in range(400)]
    for mean in means:
        for chunk in range(30):
            mean.add(random.normal() + random.normal(size=1 + 20 * (chunk % 4)), chunk)
    errors = np.sqrt(np.mean([mean.error**2 for mean in means]))
    assert errors == pytest.approx(np.std([mean.value for mean in means]), rel=3 / 800**0.5)  # three sigma
