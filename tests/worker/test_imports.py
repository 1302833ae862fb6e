"""Importing torch takes seconds, so the driver does without it. import-linter cannot tell when an import runs."""

import ast
from pathlib import Path

import nemo_rl_lite

PACKAGE = Path(nemo_rl_lite.__file__).parent
NEED_TORCH = {"torch", "triton", "megatron", "transformers"}
EXCEPTIONS = {
    # They run transformers' own modules, and are imported only for the DTensor backend.
    *(f"models.hf_modules.{file.stem}" for file in (PACKAGE / "models/hf_modules").glob("[a-z]*.py")),
    # They read and write weights.
    "driver.export",
    "models.hf_reader",
    "models.hf_writer",
    "models.stacked_experts",
    "data.megatron_corpus",  # it reads Megatron's corpus format
    "doctor.preload",  # the doctor's workers are forked from it
}


def module_level_imports(node):
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Import):
            yield from (alias.name for alias in child.names)
        elif isinstance(child, ast.ImportFrom):
            yield child.module
            yield from (f"{child.module}.{alias.name}" for alias in child.names)
        elif isinstance(child, ast.If) and "TYPE_CHECKING" in ast.unparse(child.test):
            continue
        elif not isinstance(child, ast.FunctionDef | ast.expr):
            yield from module_level_imports(child)


def module_name(file):
    return ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


def test_outside_the_worker_only_the_listed_modules_import_torch_at_module_level():
    imports = {}
    for file in PACKAGE.rglob("*.py"):
        imports[module_name(file)] = set(module_level_imports(ast.parse(file.read_text())))
    loads_torch = set()
    found = {name for names in imports.values() for name in names if NEED_TORCH & set(name.split(".")[:2])}
    while found:
        found = {module for module, names in imports.items() if names & found} - loads_torch
        loads_torch |= found
    ours = {module.removeprefix("nemo_rl_lite.") for module in loads_torch}
    assert "worker.worker" in ours
    assert {module for module in ours if not module.startswith("worker.")} == EXCEPTIONS
