import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog


@pytest.fixture
def empty_catalog():
    yield
    for name in ("train", "test"):
        DatasetCatalog.pop(name, None)
        MetadataCatalog.pop(name, None)
