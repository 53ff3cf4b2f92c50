"""Only the records know processors by name."""

import ast
import re
from pathlib import Path

import recurro
from recurro.engines.cpu.machine.microarchitectures import MICROARCHITECTURES, microarchitecture_of
from recurro.engines.cpu.machine.target import TARGETS

SOURCE = Path(recurro.__file__).parent
VENDORS = (
    r"amd|intel|apple|authenticamd|genuineintel|epyc|xeon|ryzen|graviton|znver\d*|neoverse|cortex|\w+lake"
)


def mentions(text):
    """The strings in some code that name a vendor or a processor, and its tests of any `cpu` attribute."""
    names = {name for x in TARGETS.values() for name in x.serves}
    named = re.compile(rf"\b({VENDORS}|{'|'.join(names)})\b", re.IGNORECASE)
    has_attribute = re.search(r"\.(cpu|triple)\b", text)
    nodes = list(ast.walk(ast.parse(text)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if isinstance(node, ast.Constant) and node not in docstrings and named.search(str(node.value)):
            yield node.value
        elif has_attribute and isinstance(node, ast.Compare | ast.Call):
            code = ast.unparse(node)
            if re.match(r"[\w.()]+\.(cpu|triple)(\.(startswith|endswith)\(| (==|!=|in|not in) [('{])", code):
                yield code


def test_no_code_outside_the_records_names_a_vendor_or_tests_a_processor():
    files = (x for x in SOURCE.rglob("*.py") if x.parent != SOURCE / "engines/cpu/machine")
    assert [(path.name, found) for path in files for found in mentions(path.read_text())] == []


def test_the_search_for_names_finds_them_in_code_but_not_in_prose():
    for code in ('x = name == "znver4"', 'if "Intel" in vendor: pass', 'x = target.cpu.startswith("k8")'):
        assert list(mentions(code))
    assert not list(mentions('"""Slow on AMD."""\nx = 1  # And on Intel.'))


def test_a_processor_gets_the_record_whose_key_is_the_longest_start_of_its_name():
    assert microarchitecture_of("znver4") is MICROARCHITECTURES["znver4"]
    assert microarchitecture_of("znver9") is MICROARCHITECTURES["znver"]
    assert microarchitecture_of("unheard-of") is MICROARCHITECTURES[""]
