"""Sizes and durations."""

from bitkiln.records.choice import Memory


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


def size_change(before: int, after: int) -> str:
    change = 1 - after / before
    words = f"{abs(change):.0%} {'smaller' if change > 0 else 'larger'}"
    return f"{human_bytes(before)} \u2192 {human_bytes(after)}" + (
        f" ({words})" if abs(change) >= 0.005 else ""
    )


def memory_sum(memory: Memory, context: int) -> str:
    cache = f" + {human_bytes(memory.kv_cache)} of KV cache for {context:,} tokens"
    return (
        f"{human_bytes(memory.weights)} of weights{cache * bool(memory.kv_cache)} + "
        f"{human_bytes(memory.runtime)} for the runtime and the system = "
        f"{human_bytes(memory.needed)}, of {human_bytes(memory.device)}"
    )
