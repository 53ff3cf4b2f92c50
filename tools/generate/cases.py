"""Writes the table that drives the tests of every op of the Graph API."""

from collections.abc import Mapping

from recurro.ops.composite import Composite
from tools.generate.names import NOTICE
from tools.generate.specs import with_methods

TEMPLATE = f'''\
"""Every op of the Graph API is saved whole, names its faults, and runs as the reference engine does.

{NOTICE}
"""

import pytest

from support import graph_ops

OPS = [{{}}]


@pytest.mark.parametrize("op", OPS)
def test_every_field_survives_to_bytes_and_from_bytes(op):
    graph_ops.check_round_trip(op)


@pytest.mark.parametrize("op", OPS)
def test_a_missing_operand_or_a_wrong_attribute_is_named(op):
    graph_ops.check_refusals(op)


@pytest.mark.parametrize("op", OPS)
def test_it_runs_in_strided_buffers_as_on_the_reference_engine(op, native_device):
    graph_ops.check_example(op, native_device)
'''


def op_tests(specs: Mapping[str, Composite]) -> str:
    return TEMPLATE.replace("{}", "".join(f'"{spec.name}",' for spec in with_methods(specs)))
