"""Numbers and names as text for a terminal."""


def printable(text: str) -> str:
    """Control characters written out, so that nothing in a user's file can drive the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size(count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def rate(points: float, seconds: float) -> str:
    per_second = points / max(seconds, 1e-9)
    return f"{per_second:,.0f} points/s" if per_second >= 100 else f"{per_second:.2g} points/s"
