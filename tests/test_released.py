"""What a release offered is still there, with the same defaults and positions."""

import json
from pathlib import Path

import pytest
from public_surface import public_surface

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())


@pytest.mark.parametrize("group", RELEASED)
def test_nothing_that_was_released_is_gone(group):
    assert sorted(set(RELEASED[group]) - set(public_surface()[group])) == []
