"""A setuptools plug-in that compiles the binding's 34 files as one, so that torch's headers are parsed only once."""

from pathlib import Path
from typing import Any


def register(folder: Path) -> None:
    """Makes a build that has this folder on its `PYTHONPATH` call `join_sources`."""
    info = folder / "one_unit-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: one-unit\nVersion: 1\n")
    hook = f"[setuptools.finalize_distribution_options]\none_unit = {__name__}:{join_sources.__name__}\n"
    (info / "entry_points.txt").write_text(hook)


def join_sources(distribution: Any) -> None:
    for extension in distribution.ext_modules or []:
        unit = Path(f"{extension.name}.cpp")
        unit.write_text("".join(f'#include "{source}"\n' for source in sorted(extension.sources)))
        extension.sources = [str(unit)]
        extension.extra_compile_args["cxx"].append("-O2")  # the kernels are in a library that comes compiled
