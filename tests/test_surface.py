"""Public names, flags and frames may be added to, but never taken away or changed."""

import re

import pytest

from tests import surface
from tests.support.programs import ROOT


@pytest.mark.parametrize("file", surface.SNAPSHOTS)
def test_the_surface_is_as_promised(file):
    promised = (surface.FOLDER / file).read_text()
    assert surface.current(file) == promised, "For an addition, run: python -m tests.surface"


def test_every_package_that_exports_names_is_described():
    files = (ROOT / "trioagent").rglob("__init__.py")
    exporting = [each.parent for each in files if re.search("^__all__", each.read_text(), re.M)]
    assert exporting
    assert {".".join(each.relative_to(ROOT).parts) for each in exporting} <= set(surface.MODULES)
