"""A GPU that the installed NVRTC does not know works through the host. Simulated."""

import pytest

from tests.support.cuda_simulator import need_simulator
from tests.support.processes import run_python

PROGRAM = """
    import warnings
    import numpy as np
    import storage_core as sc
    from tests.support import cuda_simulator

    cuda_simulator.install().runtime.compute_capability = {capability}
    values = np.arange(12, dtype="float32").reshape(3, 4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tensor = sc.astensor(values, device="cuda")
        assert tensor.T.to(dtype="float16").tobytes() == values.T.astype("f2").tobytes()
        assert tensor.take([2, 0], 1).tobytes() == values[:, [2, 0]].tobytes()
        tensor[:, ::2] = values[:, ::2] = 1.5
        assert tensor.tobytes() == values.tobytes()
        assert sc.full(3, 1.5, device="cuda").tolist() == [1.5] * 3
    for warning in caught:
        print(warning.message)
"""


@pytest.mark.parametrize(("capability", "extra"), [((6, 1), "'cuda'"), ((13, 0), "'cuda13'")])
def test_an_unknown_architecture_warns_once_and_gives_the_right_values(capability, extra):
    need_simulator()
    (warning,) = run_python(PROGRAM.format(capability=capability)).stdout.splitlines()
    assert "no kernels for sm_{}{}".format(*capability) in warning
    assert f"the extra {extra}" in warning
