"""Prints the public names of the checkout in the current folder. It made `release1_names.txt`:

cd RELEASE_1_CHECKOUT && PYTHONPATH=. python PATH/TO/list_names.py
"""

import ast
import dis
import inspect
from importlib import import_module
from pathlib import Path

HEADER = """\
# The public names of release 1 (6e72caf), written by list_names.py. Do not edit.
# `name=` is an optional parameter. A class's attributes follow its colon."""


def assigned_attributes(cls):
    """Return the fields that a class declares, and the names that its methods set on `self`."""
    names = set(vars(cls).get("__annotations__", ()))
    for member in vars(cls).values():
        if inspect.isfunction(member):
            code = list(dis.get_instructions(inspect.unwrap(member)))
            for index, instruction in enumerate(code):
                if instruction.opname == "STORE_ATTR" and "self" in code[index - 1].argrepr:
                    names.add(instruction.argval)
    return names


def signature_of(cls, name):
    """Return the signature of a method as an instance's caller sees it."""
    signature = inspect.signature(getattr(cls, name))
    if next(iter(signature.parameters), None) == "self":
        return signature.replace(parameters=list(signature.parameters.values())[1:])
    return signature


def _format(signature):
    bare = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else 0)
        for each in signature.parameters.values()
    ]
    return str(inspect.Signature(bare)).replace("=0", "=")


def _defined_names(body):
    for node in body:
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(node, (ast.Assign, ast.AnnAssign)):
            for target in getattr(node, "targets", None) or [node.target]:
                for each in ast.walk(target):
                    if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store):
                        yield each.id


def _class_lines(name, cls):
    members = set()
    for base in cls.__mro__:
        # A public base class has lines of its own.
        is_private_base = base.__name__.startswith("_") and base.__module__ == cls.__module__
        if base is cls or is_private_base:
            members |= set(vars(base)) | assigned_attributes(base)
    public = sorted(each for each in members if not each.startswith("_") or each == "__call__")
    methods = [each for each in public if inspect.isroutine(getattr(cls, each, None))]
    methods = [each for each in methods if callable(getattr(cls, each))]
    attributes = [each for each in public if each not in [*methods, "model_config"]]
    try:
        constructor = "" if getattr(cls, "_is_protocol", False) else _format(inspect.signature(cls))
    except ValueError:  # a built-in constructor
        constructor = ""
    yield f"{name}{constructor}: {' '.join(attributes)}".rstrip()
    for method in methods:
        yield f"{name}.{method}{_format(signature_of(cls, method))}"


def _module_lines(file):
    module = import_module(".".join(file.with_suffix("").parts).removesuffix(".__init__"))
    yield f"\n[{module.__name__}]"
    for name in dict.fromkeys(_defined_names(ast.parse(file.read_text()).body)):
        if name.startswith("_"):
            continue
        value = getattr(module, name)
        is_defined_here = getattr(value, "__module__", None) == module.__name__
        if is_defined_here and inspect.isclass(value):
            yield from _class_lines(name, value)
        elif is_defined_here and inspect.isfunction(inspect.unwrap(value)):
            yield name + _format(inspect.signature(value))
        else:
            yield name


if __name__ == "__main__":
    print(HEADER)
    for package in ("devices", "pipelines", "server"):
        for file in sorted(Path(package).rglob("*.py")):
            print(*_module_lines(file), sep="\n")
