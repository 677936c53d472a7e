"""Quantities that need the modes at many points at once. Only the names listed here are public.

Each function takes a result or a store's path, and reads it a part at a time.
"""

from gpuflow.analysis.chern import chern_number
from gpuflow.analysis.displaced import displaced_state_overlap
from gpuflow.analysis.winding import winding_number

__all__ = ["chern_number", "displaced_state_overlap", "winding_number"]
