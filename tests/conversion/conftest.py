import pytest

from tests.conversion.nemo import settings_of, write


@pytest.fixture
def converted(tmp_path):
    """From dotted keys of NeMo-RL's, and any that are typed, our settings."""
    return lambda *values, typed=(): settings_of(write(tmp_path / "nemo.yaml", *values), *typed)
