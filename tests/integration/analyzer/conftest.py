import pytest

from support import credentials


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A folder of tokens and certificates."""
    return credentials.write_all(tmp_path_factory.mktemp("secrets"))
