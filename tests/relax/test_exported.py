"""`from_exported_program` where TVM's own converters differ from PyTorch."""

import pytest
import torch
import torch.nn.functional as F

from tests.relax.test_compile import compiled
from tvm_attn.relax import from_exported_program

pytestmark = pytest.mark.xdist_group("onnx")


class Mixed(torch.nn.Module):
    def forward(self, x, n):
        shown = n > 0
        return torch.cat(
            [
                n * 0.5,
                n / (n.abs() + 1),
                100 ** (n / 8),
                n // 3,
                n.sin(),
                n.clamp(min=0.5),
                shown * -1e9,
                shown * 2,
                (n >= 0.5).float(),
                (n < n.shape[0]).float(),
                x / x.shape[0] + (n * (3 - n.shape[0])),
                torch.where(shown, shown, x),
                torch.arange(n.shape[0]) / 4,
                torch.add(x, n, alpha=2),
                torch.sub(x, 3, alpha=2),
                torch.rsub(x, 1, alpha=3),
            ]
        )


def test_integers_are_promoted_and_alpha_is_kept(tmp_path):
    sizes = {0: torch.export.Dim("length")}
    example = torch.zeros(3), torch.arange(3)
    program = torch.export.export(Mixed(), example, dynamic_shapes=(sizes, sizes))
    model = compiled(from_exported_program(program), tmp_path)
    x, n = torch.linspace(-2, 2, 9), torch.arange(-4, 14, 2)
    (out,) = model.run(None, {"x": x.numpy(), "n": n.numpy()})
    torch.testing.assert_close(torch.from_numpy(out), Mixed()(x, n))


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_resizing_reads_the_pixels_that_pytorch_reads(tmp_path):
    ways = [
        {"size": (7, 14)},
        {"scale_factor": (1.1, 0.6)},
        {"scale_factor": (2.1, 1.7)},
        {"scale_factor": (1.7, 1.1), "mode": "bilinear"},
        {"scale_factor": (1.1, 0.7), "mode": "bicubic"},
        {"size": (7, 9), "mode": "bilinear", "antialias": True},
    ]
    resize = Calls(lambda x: [F.interpolate(x, **way) for way in ways])
    x = torch.arange(48.0).sin().view(1, 2, 4, 6)
    model = compiled(from_exported_program(torch.export.export(resize, (x,))), tmp_path)
    outs = [torch.from_numpy(out) for out in model.run(None, {"x": x.numpy()})]
    torch.testing.assert_close(outs, resize(x))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: F.interpolate(x, 3, mode="bilinear", antialias=True), "antialias"),
        (lambda x: F.avg_pool2d(x, 2, divisor_override=3), "divisor_override"),
    ],
)
def test_an_option_that_tvm_ignores_is_refused(function, cause):
    with pytest.raises(ValueError, match=cause):
        from_exported_program(torch.export.export(Calls(function), (torch.zeros(1, 1, 4, 4),)))


def test_a_program_that_keeps_state_is_refused():
    norm = torch.nn.BatchNorm1d(4)
    with pytest.raises(ValueError, match=r"writes the buffers \['running_mean'"):
        from_exported_program(torch.export.export(norm, (torch.zeros(3, 4),)))
    with pytest.raises(TypeError, match="program: got BatchNorm1d"):
        from_exported_program(norm)
