"""Unmodified transformers models, and the two examples that use them."""

import pytest

from tests.support.parts import MINILM, SMOLLM, need_checkpoint, need_installed
from tests.support.processes import run_python


@pytest.mark.posix("fork")
def test_models_run_lazily_and_a_killed_run_resumes(tmp_path):
    need_installed("transformers", "accelerate")
    for model in (SMOLLM, MINILM):
        need_checkpoint(model)
    program = f"""
        import pathlib
        from tests.torch_module import real_models
        real_models.main(pathlib.Path({str(tmp_path)!r}))
    """
    run_python(program, env={"OMP_NUM_THREADS": "1"}, timeout=280)
