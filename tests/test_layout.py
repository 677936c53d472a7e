"""Rules of the package's layout that the import contracts cannot state."""

import ast
import re
from collections import Counter
from pathlib import Path

import gpuflow

PACKAGE = Path(gpuflow.__file__).parent
SOURCES = {str(x.relative_to(PACKAGE)): x.read_text() for x in PACKAGE.rglob("*.py")}


def test_only_the_back_ends_ask_which_device_it_is():
    question = re.compile(r"xp is (not )?np\b|is (not )?CPU\b|backend\.memory_bytes is")
    asking = [name for name, text in SOURCES.items() if question.search(text)]
    assert [name for name in asking if not name.startswith("backends/")] == []


def test_no_two_classes_have_the_same_name():
    nodes = (node for text in SOURCES.values() for node in ast.walk(ast.parse(text)))
    counts = Counter(x.name.lstrip("_") for x in nodes if isinstance(x, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []
