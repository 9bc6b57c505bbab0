"""Write the files that are derived from others: the gRPC stubs, the plan's JSON Schema and the dashboards.

With --check, write nothing, and fail if any of them is out of date.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
STUBS = ROOT / "common" / "neurofed_common" / "v1"


def stubs() -> dict[Path, str]:
    protos = sorted((ROOT / "protos").rglob("*.proto"))
    services = [proto for proto in protos if "\nservice " in proto.read_text()]
    plugins = Path(sys.executable).parent
    protoc = [
        *(sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT / 'protos'}"),
        f"--plugin=protoc-gen-mypy={plugins / 'protoc-gen-mypy'}",
        f"--plugin=protoc-gen-mypy_grpc={plugins / 'protoc-gen-mypy_grpc'}",
    ]
    with tempfile.TemporaryDirectory() as out:
        subprocess.run([*protoc, f"--python_out={out}", f"--mypy_out=quiet:{out}", *protos], check=True)
        subprocess.run([*protoc, f"--grpc_python_out={out}", f"--mypy_grpc_out=quiet:{out}", *services], check=True)
        # protoc names Python modules after the proto files' folder, but the stubs live in `common`.
        return {
            STUBS / file.name: file.read_text()
            .replace("from neurofed.v1 import", "from neurofed_common.v1 import")
            .replace(f"'neurofed.v1.{file.stem}'", f"'neurofed_common.v1.{file.stem}'")
            for file in Path(out).rglob("*.py*")
        }


def documents() -> dict[Path, str]:
    import dashboards  # only now, since these import the stubs
    from neurofed_common.plan import Plan

    contents = {
        "docs/plan.schema.json": Plan.model_json_schema(),
        "k8s/neurofed/dashboards/training.json": dashboards.training(),
        "k8s/neurofed/dashboards/health.json": dashboards.health(),
    }
    return {ROOT / path: json.dumps(content, indent=2) + "\n" for path, content in contents.items()}


def update(wanted: dict[Path, str], present: Iterable[Path] = ()) -> None:
    stale = [path for path, text in wanted.items() if not path.exists() or path.read_text() != text]
    orphans = [path for path in present if path not in wanted]
    if "--check" in sys.argv:
        if stale or orphans:
            names = ", ".join(str(path.relative_to(ROOT)) for path in stale + orphans)
            sys.exit(f"Out of date: {names}. Run `make generate`.")
        return
    for path in stale:
        path.write_text(wanted[path])
    for path in orphans:
        path.unlink()


if __name__ == "__main__":
    update(stubs(), STUBS.glob("*_pb2*"))
    update(documents())
