"""The first example of a page runs as it is printed."""

import re

import numpy as np
import pytest

from tests.support import ROOT


@pytest.mark.parametrize(
    "page", ["README.md", *(f"docs/{x}.md" for x in ("decoding", "flex", "quantized", "training"))]
)
def test_the_first_example_runs(page):
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)[1], names)
    assert names["out"].shape[:2] == (1, 8) and np.isfinite(names["out"]).all()
