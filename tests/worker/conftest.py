import pytest
import torch

from tests.jobs import plan_for
from tests.ranks import policy_for


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """On tiny models, further threads only spin while they wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def one_rank_policy(model):
    """A policy with default settings, for tests that change neither its weights nor its worker."""
    with policy_for(plan_for(model)) as policy:
        yield policy
