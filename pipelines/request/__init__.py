"""Turns a request's parameters into tasks. It knows no HTTP and imports no torch.

`params` declares the fields, and `resolve` fills in their defaults. To add a field, declare it in
`params.py` with the annotations of `field_rules.py` and `png_keys.py` that apply, and give the task
an attribute of the same name. Validation, the routes, the command line, the reply's settings and
the PNG parameters all follow from the declaration.
"""
