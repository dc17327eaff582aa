"""Turns a request's parameters into tasks, without HTTP. It imports no torch."""
