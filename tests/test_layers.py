import re
from pathlib import Path

import pytest

import vpcca

CORE = ["model", "guides", "inference"]


@pytest.mark.parametrize("package", CORE)
def test_the_mathematics_imports_nothing_from_the_rest(package):
    sources = [path.read_text() for path in (Path(vpcca.__file__).parent / package).rglob("*.py")]
    imported = set(re.findall(r"(?:from|import) vpcca\.(\w+)", "\n".join(sources)))
    assert "model" in imported
    assert imported <= set(CORE)
