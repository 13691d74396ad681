"""Private names of Gradio."""

from typing import Any

import gradio as gr

from bitkiln.compat.moved import private_names


@private_names("gradio")
def block_id(block: Any) -> int:
    return int(block._id)


@private_names("gradio")
def event_data(event: gr.EventData) -> Any:
    return event._data


@private_names("gradio")
def hide_from_mcp(handler: Any) -> None:
    # Assigning to a name that Gradio no longer reads would raise nothing.
    _ = gr.mcp.tool()(lambda: None)._mcp_type
    handler._mcp_type = None


@private_names("gradio")
def slow_polling(page: gr.Blocks, seconds: float) -> None:
    """Gradio polls its queue a thousand times a second, which takes a tenth of a core."""
    queue = page._queue
    _ = queue.sleep_when_free, queue.progress_update_sleep_when_free
    queue.sleep_when_free, queue.progress_update_sleep_when_free = seconds, 10 * seconds
