"""Devices and their back ends, and how to run a torch module on them."""

from devices import legacy

legacy.install()
