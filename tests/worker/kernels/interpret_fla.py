"""Runs flash-linear-attention's kernels in Triton's interpreter, as a program of its own."""

import ast
import sys

from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner

from nemo_rl_lite.models.architecture import Recurrent
from tests.worker.recurrence_oracle import assert_recurrence_is_as_defined, random_case


def with_tensor_counter(transformer, loop):
    """The compiler makes a loop's counter a tensor, and the interpreter does so only with what is assigned."""
    if ast.unparse(loop.iter).startswith("range("):
        counter = loop.target.id
        loop.body.insert(0, ast.parse(f"{counter} = {counter}").body[0])
    return transformer.generic_visit(loop)


def check_gated_norm(fla_scan, gates_last):
    import torch
    import torch.nn.functional as F

    def norm(x):
        return F.rms_norm(x.unflatten(1, (-1, 12)), [12], eps=1e-3).flatten(1) * weight

    x, projected, weight = inputs = [torch.randn(shape, requires_grad=True) for shape in [(5, 24), (5, 40), (24,)]]
    gate = projected[:, 3:27]
    ours = fla_scan.gated_norm(x, gate, weight, 1e-3, 12, gates_last)
    expected = norm(x) * F.silu(gate) if gates_last else norm(x * F.silu(gate))
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out.sin().sum(), inputs) for out in (ours, expected)))


def main(kind, decay):
    interpreter.ASTTransformer.visit_For = with_tensor_counter
    # With no GPU to time them on, the first block sizes win.
    Autotuner._bench = lambda *arguments, **named: [0, 0, 0]
    Autotuner.check_disk_cache = lambda self, key, configs, benchmark: benchmark()
    from nemo_rl_lite.worker.ops import fla_scan

    fla_scan.BACKWARD_IS_MISCOMPILED = decay == "channel"
    shape = Recurrent((0,), kind, heads=2, key_heads=1, key_size=16, value_size=24, conv_width=4)
    segments, *_ = case = random_case(shape, seed=4)
    assert any(segment.parent is not None and len(segments[segment.parent].tokens) > 64 for segment in segments)
    assert_recurrence_is_as_defined(shape, case, uses_fla=True)
    check_gated_norm(fla_scan, gates_last=kind == "delta")


if __name__ == "__main__":
    main(*sys.argv[1:])
