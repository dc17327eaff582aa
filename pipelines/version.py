"""The release number. It is here because generated files record it, and the server imports it."""

VERSION = "0.1.0"
