"""A sample's advantage within its group, under each choice of baseline and scale."""

import numpy as np
import pytest

from nemo_rl_lite.algorithms.advantages import group_advantages

OPTIONS = {
    "mean": {"normalize": False, "leave_one_out": False},
    "leave-one-out": {"normalize": False, "leave_one_out": True},
    "normalized": {"normalize": True, "leave_one_out": False},
    "normalized-leave-one-out": {"normalize": True, "leave_one_out": True},
}
pytestmark = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


@pytest.mark.parametrize("rewards", [[0, 0, 1, 0, 0], [0.7] * 7 + [0.1]])
def test_a_lone_success_or_failure_is_bounded(rewards, options):
    assert 0.5 < np.abs(group_advantages(np.array([rewards], float), **options)).max() < 3


@pytest.mark.parametrize("rewards", [[0.7] * 8, [0.7], [-1, -1, None, -1], [None, None]])
def test_equal_or_missing_rewards_give_exactly_zero(rewards, options):
    assert group_advantages(np.array([rewards], float), **options).tolist() == [[0] * len(rewards)]


def test_advantages_sum_to_zero_keep_the_order_and_ignore_other_groups(options):
    random = np.random.default_rng(0)
    for _ in range(200):
        rewards = random.choice([0, 0.1, 0.7, 5, np.nan], size=(3, random.integers(1, 12)))
        advantages = group_advantages(rewards, **options)
        scored = ~np.isnan(rewards[0])
        np.testing.assert_allclose(advantages.sum(1), 0, atol=1e-9)
        np.testing.assert_allclose(group_advantages(rewards[:1] + 100, **options)[0], advantages[0], atol=1e-9)
        assert not advantages[0, ~scored].any()
        assert (np.diff(advantages[0, scored][rewards[0, scored].argsort()]) >= 0).all()
