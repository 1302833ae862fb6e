import pytest

from tests.jobs import plan_for
from tests.ranks import policy_for


@pytest.fixture(scope="module")
def one_rank_policy(model):
    """A policy with default settings, for tests that change neither its weights nor its worker."""
    with policy_for(plan_for(model)) as policy:
        yield policy
