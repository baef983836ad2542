import pytest

from tests.tiny_models import make_model


@pytest.fixture(scope="session")
def float_model(tmp_path_factory):
    """A random grouped-query Llama in float32. Read it only."""
    return make_model(tmp_path_factory.mktemp("float") / "model", dtype="float32")
