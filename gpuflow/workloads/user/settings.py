"""The keys of a workflow that runs a user's function."""

from gpuflow.inputs.settings import SweepSettings
from gpuflow.inputs.stacks import StackInput


class UserSettings(SweepSettings):
    """A function of your own, from --plugin or an installed package."""

    workflow: str
    """The function's name."""
    input: StackInput = None
    """A stack. Its leading dimensions are axes, before those of the sweep."""
