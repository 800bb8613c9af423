import pytest

from tests.released import files


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """The folder of the data files, which is not where they lay when the states were saved."""
    return files.unpack(tmp_path_factory.mktemp("released"))
