"""The validation of options against the command that receives them."""

from pathlib import Path

import numpy as np
import pytest

import streampca


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, m: streampca.fit(x, overwrite=True), "writes to an out"),
        (lambda x, m: streampca.Accumulator(checkpoint="saved"), "pickle its"),
        (lambda x, m: m.evaluate(x, overwrite=True), "writes to an out"),
        (lambda x, m: m.update(x, overwrite=True), "writes to an out"),
        (lambda x, m: m.transform(x, sample_weight=np.ones(4)), "does not change a sample's own"),
        (lambda x, m: m.transform(x, checkpoint="saved"), "checkpoint is for .* Give out too"),
        (lambda x, m: m.transform(x, scheduler="tcp://127.0.0.1:1"), "scheduler is for"),
        (lambda x, m: m.reconstruct(x, overwrite=True), "overwrite is for .* Give out too"),
    ],
)
def test_python_rejects_inapplicable_option(call, message):
    with pytest.raises(streampca.OptionError, match=message):
        call(np.eye(4), streampca.fit(np.eye(4), 2, updatable=True))


def test_error_formats_options_for_each_interface(shell):
    np.save("x.npy", np.ones((2, 3, 4)))
    assert "--sample-axes 0,1: N = 6" in shell("fit", "x.npy", status=2).err
    with pytest.raises(streampca.InputError, match=r"sample_axes=\(0, 1\): N = 6"):
        streampca.fit("x.npy")
    Path("jobs.yaml").write_text("jobs: [{input: x.npy, out: run}]")
    result = shell("run", "jobs.yaml", status=1)
    assert "sample_axes: 0,1: N = 6" in result.out + result.err


def test_shell_rejects_inapplicable_option(shell):
    assert "Give --out too" in shell("fit", "x.npy", "--overwrite", status=2).err
    arguments = ("transform", "run", "x.npy", "-o", "s.npy", "--sample-weight", "w.npy")
    assert "does not change a sample's own result" in shell(*arguments, status=2).err


@pytest.mark.parametrize(
    ("options", "step"),
    [
        ({"center_by": np.arange(4) % 2}, "center_by"),
        ({"regress_out": np.arange(4)}, "regress_out"),
        ({"scale_by": "binomial"}, "scale_by binomial"),
    ],
)
def test_centering_step_rejects_center_false(options, step):
    with pytest.raises(streampca.OptionError, match=f"^{step} subtracts each feature's mean"):
        streampca.fit(np.eye(4), center=False, **options)
