"""The native HTTP API: it translates requests to tasks, and pictures to replies."""
