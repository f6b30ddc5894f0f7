import pytest

from tests.support import tiny
from tests.support.runs import ROWS, SETTINGS


@pytest.fixture
def config(tied_base, tmp_path):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    return SETTINGS | {"model": tied_base, "data": data, "output_dir": tmp_path / "run"}
