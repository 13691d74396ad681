"""Running the engine for the app: a queue, a process for each job, and ZeroGPU."""
