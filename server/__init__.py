"""The HTTP API, the command line, stored jobs and the pool of workers."""

from pipelines.version import VERSION as VERSION
