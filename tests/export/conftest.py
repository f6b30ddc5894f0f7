import pytest

from tests.support import tickets


@pytest.fixture(scope="session")
def ticket_run(short_base, tmp_path_factory):
    return tickets.train(short_base, tmp_path_factory.mktemp("tickets"))
