"""Sizes and durations as people read them."""


def human_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size * 0.9995:
            return (
                f"{count / size:.3g} {unit}"
                if count < size * 999.5
                else f"{count / size:,.0f} {unit}"
            )
    return f"{count:.0f} B"


def human_seconds(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    if seconds < 5400:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"
