"""The keys of a workflow that runs a user's function."""

from typing import Annotated

from pydantic import Field

from gpuflow.inputs.settings import SweepSettings
from gpuflow.inputs.stacks import StackInput
from gpuflow.keys import EmptyIfNull


class UserSettings(SweepSettings):
    """A function of your own, from --plugin or an installed package."""

    workflow: str
    """The function's name."""
    input: StackInput = None
    """A stack. Its leading dimensions are axes, before those of the sweep."""
    inputs: Annotated[dict[str, StackInput], EmptyIfNull] = Field(default_factory=dict)
    """Several stacks, by their arguments' names. Their leading dimensions broadcast."""
