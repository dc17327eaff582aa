"""HTTP, jobs and the pool of workers."""
