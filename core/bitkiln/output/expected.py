"""The refusals of the check before publishing."""

from bitkiln.formats.bitsandbytes.write import STATE
from bitkiln.records.errors import BitkilnError
from bitkiln.records.tensors import TensorInfo


def expect(key: str, found: TensorInfo | None, wanted: TensorInfo) -> None:
    if found is None:
        raise failed(f"{key} is missing")
    # The quant state is JSON text, whose length varies.
    if found.dtype != wanted.dtype or (found.shape != wanted.shape and STATE not in key):
        raise failed(
            f"{key} is {found.dtype} {list(found.shape)}, and a loader expects "
            f"{wanted.dtype} {list(wanted.shape)}"
        )


def failed(problem: str) -> BitkilnError:
    return BitkilnError(
        f"The output failed its check, so nothing was published: {problem}. "
        "This is a fault in bitkiln; please report it with the model's name."
    )
