"""Private names of numba."""

from bitkiln.compat.moved import private_names

with private_names("numba"):
    from numba.core import cgutils
    from numba.core.registry import cpu_target

__all__ = ["cgutils", "load_typing_rules"]


@private_names("numba")
def load_typing_rules() -> None:
    """numba otherwise does this at the first call of a kernel."""
    cpu_target.target_context.refresh()
