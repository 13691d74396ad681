"""Image and video models, for diffusers and ComfyUI."""
