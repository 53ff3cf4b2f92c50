"""Brings the generated files up to date, or with --check says which are not."""

import argparse
import sys
from pathlib import Path

from recurro.ops import composites as _registers_the_builders  # noqa: F401
from recurro.ops.composite import COMPOSITES
from tools.generate.cases import op_tests
from tools.generate.engines import engines_page
from tools.generate.flatc import SchemaError, read_schemas
from tools.generate.interface import interface_page
from tools.generate.manual import reference_page
from tools.generate.python import formatted, methods
from tools.generate.schema import layouts, ops_schema

ROOT = Path(__file__).parents[2]
SCHEMAS = ROOT / "src/recurro/plan/schema"


def generated(flatc: str) -> dict[Path, str]:
    schemas = {path.name: path.read_text() for path in sorted(SCHEMAS.glob("*.fbs"))}
    schemas["ops.fbs"] = ops_schema(COMPOSITES, read_schemas(flatc, schemas))
    python = {
        ROOT / "src/recurro/api/graph/methods.py": methods(COMPOSITES),
        ROOT / "tests/api/graph/test_ops.py": op_tests(COMPOSITES),
    }
    return {
        **{path: formatted(path, text) for path, text in python.items()},
        ROOT / "docs/graph-ops.md": reference_page(COMPOSITES),
        ROOT / "docs/engines.md": engines_page(COMPOSITES),
        ROOT / "docs/reference.md": interface_page(ROOT / "src"),
        SCHEMAS / "ops.fbs": schemas["ops.fbs"],
        SCHEMAS.parent / "layouts.py": layouts(read_schemas(flatc, schemas)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flatc", default="flatc")
    parser.add_argument("--check", action="store_true")
    arguments = parser.parse_args()
    try:
        files = generated(arguments.flatc)
    except SchemaError as error:
        sys.exit(str(error))
    stale = [path for path, text in files.items() if not path.exists() or path.read_text() != text]
    if arguments.check and stale:
        sys.exit(f"Run `make generate`, to update {', '.join(str(path.relative_to(ROOT)) for path in stale)}")
    for path in stale:
        path.write_text(files[path])
        print(f"wrote {path.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
