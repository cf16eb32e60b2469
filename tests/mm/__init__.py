"""Only ranks import MMDetection: once conda-forge's build is loaded, a backward pass on several threads hangs."""

from importlib.util import find_spec

import pytest

NEEDS_MMDET = [pytest.mark.compat, pytest.mark.skipif(not find_spec("mmdet"), reason="needs MMDetection")]
