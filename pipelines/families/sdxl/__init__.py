"""SDXL and its refiner."""
