"""The Gradio app: its page and its API."""
