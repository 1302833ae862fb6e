"""Holds G1 and G9."""

import numpy as np
import pytest

from nemo_rl_lite.algorithms.advantages import group_advantages

OPTIONS = [{"normalize": normalize, "leave_one_out": alone} for normalize in (False, True) for alone in (False, True)]
pytestmark = pytest.mark.parametrize("options", OPTIONS, ids=str)


@pytest.mark.parametrize("rewards", [[0, 0, 1, 0, 0], [0.7] * 7 + [0.1]])
def test_g1_a_lone_success_or_failure_is_bounded(rewards, options):
    assert 0.5 < np.abs(group_advantages(np.array([rewards], float), **options)).max() < 3


@pytest.mark.parametrize("rewards", [[0.7] * 8, [0.7], [-1, -1, None, -1], [None, None]])
def test_g1_g9_equal_or_missing_rewards_give_exactly_zero(rewards, options):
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
