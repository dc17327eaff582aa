"""The job stores: SQLite for one machine, Redis for several replicas."""
