"""HTTP, jobs and the pool of workers."""

VERSION = "0.1.0"
