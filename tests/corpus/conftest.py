import pytest

pytest.register_assert_rewrite("tests.corpus.support")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk(monkeypatch):
    """Only a power cut could tell, and it is most of the time of a tiny build."""
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
