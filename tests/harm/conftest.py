import pytest

from testing.ways import STOCK, WAYS


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def like_stock(ranks):
    """like_stock(function, ...) runs `function(rank, guarded, ...)` both ways, and returns the guarded job."""

    def run(function, *arguments, **options):
        stock, job = (ranks(function, guarded, *arguments, **options) for guarded in (False, True))
        assert job.results == stock.results
        assert not [each for rank in range(len(job.codes)) for each in job.findings(rank) if each.severity == "error"]
        return job

    return run


@pytest.fixture(params=WAYS)
def way(request):
    return request.param


@pytest.fixture
def as_stock(ranks, way):
    """as_stock(function, ...) runs `function(rank, way, ...)` with and without the guard, and returns the former."""

    def run(function, *arguments, **options):
        stock, job = (ranks(function, each, *arguments, **options) for each in (STOCK, way))
        assert job.results == stock.results
        return job

    return run
