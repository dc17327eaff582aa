"""Every public name of release 1 imports from its old path, and takes its old arguments."""

import inspect
import re
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import pytest

from devices.legacy.attributes import RenamedAttribute
from devices.legacy.table import load_table
from tests.legacy.list_names import assigned_attributes, signature_of

OPTIONAL_PACKAGES = {"pyopencl", "ray", "torchvulkan"}
LINE = re.compile(r"(\w+)(?:\.(\w+))?(\(.*\))?:?(.*)")
Parameter = inspect.Parameter

pytestmark = pytest.mark.filterwarnings("ignore::devices.legacy.LegacyNameWarning")


def read_listing():
    listing = {}
    for line in Path(__file__).with_name("release1_names.txt").read_text().splitlines():
        if line.startswith("["):
            lines = listing[line.strip("[]")] = []
        elif line and not line.startswith("#"):
            lines.append(line)
    return listing


def parse_signature(text):
    source = f"def function{text.replace('=', '=0')}: pass"
    namespace = {}
    exec(source, namespace)
    return inspect.signature(namespace["function"])


def argument_problems(old, new, renames):
    """Yield the ways in which a call that fitted the `old` signature would now go wrong."""
    kinds = {each.kind for each in new.parameters.values()}
    positional = [n for n, p in new.parameters.items() if p.kind <= Parameter.POSITIONAL_OR_KEYWORD]
    keywords = [n for n, p in new.parameters.items() if p.kind is not Parameter.POSITIONAL_ONLY]
    required = set()
    for index, (name, parameter) in enumerate(old.parameters.items()):
        if parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
            if parameter.kind not in kinds:
                yield f"no longer takes {parameter}"
            continue
        current = renames.get(name, name).partition(".")[0]
        if parameter.default is Parameter.empty:
            required.add(current)
        if parameter.kind is not Parameter.KEYWORD_ONLY:
            if index >= len(positional):
                if Parameter.VAR_POSITIONAL not in kinds:
                    yield f"no longer takes `{name}` by position"
            elif parameter.kind is Parameter.POSITIONAL_ONLY:
                required.add(positional[index])
                continue
            elif positional[index] != current:
                required.add(positional[index])
                yield f"argument {index} was `{name}` and is `{positional[index]}`"
                continue
        if current not in keywords and Parameter.VAR_KEYWORD not in kinds:
            yield f"no longer takes the keyword `{name}`"
    for name, parameter in new.parameters.items():
        is_variadic = parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        if parameter.default is Parameter.empty and not is_variadic and name not in required:
            yield f"now requires `{name}`"


def has_attribute(cls, name):
    member = inspect.getattr_static(cls, name, None)
    if isinstance(member, RenamedAttribute):
        return has_attribute(cls, member.new.partition(".")[0])
    return hasattr(cls, name) or any(name in assigned_attributes(base) for base in cls.__mro__)


def old_keywords(value):
    """Return the renames of the wrappers that a call to `value` passes through."""
    functions = [value.__new__, value.__init__] if inspect.isclass(value) else [value]
    renames = {}
    for function in functions:
        renames |= getattr(function, "old_keywords", {})
    return renames


def problems_of(module, line):
    name, method, parameters, attributes = LINE.fullmatch(line).groups()
    if not hasattr(module, name):
        if not method:
            yield f"{name} is missing"
        return
    value = getattr(module, name)
    for attribute in attributes.split():
        if not inspect.isclass(value) or not has_attribute(value, attribute):
            yield f"{name}.{attribute} is missing"
    if not parameters:
        return
    if not method:
        signature = inspect.signature(value)
    elif inspect.isroutine(getattr(value, method, None)) and callable(getattr(value, method)):
        name = f"{name}.{method}"
        signature = signature_of(value, method)
        value = getattr(value, method)
    else:
        yield f"{name}.{method}() is missing"
        return
    for problem in argument_problems(parse_signature(parameters), signature, old_keywords(value)):
        yield f"{name}: {problem}"


LISTING = read_listing()


@pytest.mark.parametrize("path", LISTING)
def test_a_module_keeps_its_names(path):
    problems = []
    for line in ["__name__", *LISTING[path]]:
        try:
            problems += problems_of(import_module(path), line)
        except ImportError as error:
            if error.name in OPTIONAL_PACKAGES:
                pytest.skip(f"needs {error.name}")
            problems.append(f"{LINE.match(line)[1]} does not import: {error}")
    if problems:
        pytest.fail("\n".join(f"{path}:{each}" for each in dict.fromkeys(problems)), pytrace=False)


def test_the_table_is_keyed_by_old_paths():
    table = load_table()
    paths = [*table.modules, *table.names, *table.attributes, *table.arguments, *table.patches]
    assert [path for path in paths if path.partition(":")[0] not in LISTING] == []


@pytest.mark.parametrize(
    ("new", "problem"),
    [
        ("(b, a=)", "argument 0 was `a` and is `b`"),
        ("(a, b)", "now requires `b`"),
        ("(a, b=, *, c)", "now requires `c`"),
        ("(a, *, b=)", "no longer takes `b` by position"),
        ("(a, b=, /)", "no longer takes the keyword `a`"),
    ],
)
def test_a_changed_signature_is_noticed(new, problem):
    assert problem in argument_problems(parse_signature("(a, b=)"), parse_signature(new), {})


def test_every_move_leads_somewhere():
    for path in [*load_table().modules.values(), *load_table().names.values()]:
        try:
            resolve_name(path)
        except ImportError as error:
            assert error.name in OPTIONAL_PACKAGES, path
