import pytest

import embedshard as es
from tests.cli.conftest import _elsewhere, embedshard, refusal  # noqa: F401
from tests.contents import state


@pytest.fixture
def small_pieces(monkeypatch):
    """So that small files span many pieces."""
    for module in ("source", "spool", "text"):
        monkeypatch.setattr(f"embedshard.interchange.{module}.PIECE_BYTES", 512)
    monkeypatch.setattr("embedshard.interchange.listing._IDS_AT_ONCE", 16)
    monkeypatch.setattr("embedshard.interchange.spool._RUN_PIECES", 2)
    monkeypatch.setattr("embedshard.interchange.words._ROWS_AT_ONCE", 1)


@pytest.fixture
def refused(client, table):
    """Import a file that must be refused by name and change nothing. Returns the message."""
    table.assign([1], [[1, 2, 3, 4]])
    before = state(table)

    def attempt(path, **options):
        with pytest.raises(es.Error) as caught:
            client.import_table(table.name, path, **options)
        assert repr(str(path)) in str(caught.value)
        assert state(table) == before and table.name not in client.unfinished_imports()
        return str(caught.value)

    return attempt
