"""Memory-mapped weights, offloading by blocks, and splitting over several devices."""
