"""Bounds on input. Each is checked before anything of that size is allocated."""

from gpuflow.errors import Key, WorkflowError

FILE_BYTES = 4 * 2**20
FILE_VALUES = 1_000_000  # after YAML aliases are expanded
NESTING = 100  # of YAML collections, and of one expression
EXPANDED_NESTING = 200  # of an expression with its names written out
MATRIX_SIZE = 16_384  # of one that is dense, or diagonalised
VECTOR_SIZE = 2**26  # of a state, and of a sparse matrix
SPACE_SIZE = 2**62  # of a sum of local terms
LOCAL_TERMS = 2**18
WINDOW_LEVELS = 4096  # with `nearest`, where no matrix fits
PERIODS = 10**9
STORED_TIMES = 2**22
OPEN_SYSTEM_SIZE = 8192
SUPEROPERATOR_LEVELS = 64  # of an open system whose n² x n² map is formed
ARRAY_ENTRIES = MATRIX_SIZE**2
LIST_LENGTH = 100_000  # also the passes of all the loops in one expression
OPERATOR_TERMS = 20_000
OPERATOR_POWER = 1024
TIMES = 10_000
GATE_EVOLUTIONS = 4096
SIDEBANDS = 1000
WAVEFORM_TERMS = 256
VARIED_NUMBERS = 4096  # in a search, or in a list that is differentiated by
AXES = 16
SIZES = 256  # combinations of the values of the axes that change a size
AXIS_LENGTH = 10**8
GRID_POINTS = 10**10
CHUNK_BYTES = 2**33
IN_MEMORY_BYTES = 2**30


def require_within(count: float, limit: int, subject: str, key: Key = ()) -> None:
    """The subject starts the message, as in "17 axes are"."""
    if count > limit:
        raise WorkflowError(f"{subject} over the limit of {limit:,}", key)


def require_whole_states(size: int, key: Key = ()) -> None:
    """For a result that needs a sector's states written out in a space of that size."""
    subject = f"it needs states of the whole space, and its {size:,} entries are"
    require_within(size, VECTOR_SIZE, subject, key)
