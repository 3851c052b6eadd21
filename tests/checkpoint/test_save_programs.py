"""Saves to a real S3 server, and for transformers. `nox -s checkpoints` runs them."""

import os
import shutil

import numpy as np
import pytest

import storage_core as sc
from tests.checkpoint import commits
from tests.checkpoint.samples import MIB, contents, noise
from tests.checkpoint.seaweedfs import serving_s3
from tests.support.parts import missing, need_installed, need_module
from tests.support.processes import run_python

pytestmark = pytest.mark.programs

LARGE = {"w": noise((120 * MIB + 3,), "uint8"), "n": noise((3,), "int64")}


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    weed = shutil.which("weed", path=os.environ.get("PROGRAMS")) or missing("weed is missing")
    with serving_s3(weed, tmp_path_factory.mktemp("seaweedfs")) as started:
        yield started


def open_uploads(system):
    return len(system.call_s3("list_multipart_uploads", Bucket="models").get("Uploads", ()))


def test_a_large_file_goes_up_in_parts_and_a_failure_leaves_it(s3, path):
    (system, options), url = s3, "s3://models/a b/large.safetensors"
    sc.save(url, LARGE, storage_options=options, background=True).result()
    with pytest.raises(ZeroDivisionError):
        sc.save(url, {"w": LARGE["w"]}, storage_options=options, progress=lambda a, b: 1 / (b - a))
    sc.save(path, LARGE)
    assert system.cat_file(url) == path.read_bytes()
    assert open_uploads(system) == 0


def test_a_part_that_fails_fails_the_save(s3, monkeypatch):
    (system, options), url = s3, "s3://models/failing"
    client = need_module("aiobotocore.client").AioBaseClient
    call = client._make_api_call

    def failing(self, request, parameters):
        if parameters.get("PartNumber") == 8:
            raise PermissionError("expired")
        return call(self, request, parameters)

    monkeypatch.setattr(client, "_make_api_call", failing)
    with pytest.raises(PermissionError, match=f"{url} cannot be written"):
        sc.save(url, LARGE, storage_options=options)
    assert (system.exists(url), open_uploads(system)) == (False, 0)


@pytest.mark.parametrize("size", [None, 16, 2**30])
def test_the_uploads_of_killed_saves_do_not_pile_up(s3, size):
    (system, options), url = s3, f"s3://models/killed-{size}"
    settings = {"max_shard_size": size, "storage_options": options}
    for _ in range(2):
        run_python(f"""
            import os, storage_core as sc
            def die(done, _):
                done > 2**24 and os._exit(0)
            sc.save({url!r}, {{"n": 1, "w": bytes(2**25)}}, progress=die, **{settings!r})
        """)
        assert open_uploads(system) == 1
    sc.save(url, LARGE, **settings)
    assert contents(sc.load(url, storage_options=options)) == contents(LARGE)
    assert open_uploads(system) == 0
    assert size is None or commits.strays(url, options) == []


@pytest.mark.parametrize(("old", "new"), commits.CHANGES)
def test_a_kill_or_a_failure_at_any_request_leaves_the_old_or_the_new(s3, old, new):
    commits.sweep(f"s3://models/sweep-{old}-{new}", old, new, commits.S3_STEPS, s3[1])


def test_of_two_saves_at_once_the_cleared_one_raises(s3):
    url, options = "s3://models/rivals", s3[1]

    def rival(done, total):
        if done == total:
            run_python(f"from tests.checkpoint.commits import *; save({url!r}, 2, 8, {options!r})")

    with pytest.raises(OSError, match="not committed"):
        commits.save(url, 1, commits.SHARDED, options, progress=rival)
    assert commits.version(url, options) == 2


def test_an_upload_that_is_under_way_at_exit_ends(s3):
    url, options = "s3://models/at-exit", s3[1]
    run_python(f"""
        import storage_core as sc
        sc.save({url!r}, {{"w": bytes(2**25)}}, background=True, storage_options={options!r})
    """)
    assert sc.load(url, storage_options=options)["w"].shape == (2**25,)


def test_a_wrong_key_and_a_bare_bucket_are_errors(s3):
    with pytest.raises(PermissionError, match="s3://models/w"):
        sc.save("s3://models/w", {"w": np.ones(1)}, storage_options=s3[1] | {"secret": "wrong"})
    with pytest.raises(sc.InvalidArgumentError, match="is a bucket"):
        sc.save("s3://models", {}, storage_options=s3[1])


def test_transformers_opens_our_folders_and_we_replace_its_own(tmp_path):
    need_installed("transformers")
    program = f"""
        import os, torch, transformers, storage_core as sc
        sizes = dict(hidden_size=16, intermediate_size=32, num_attention_heads=2, vocab_size=64)
        config, folder = transformers.LlamaConfig(num_hidden_layers=2, **sizes), {str(tmp_path)!r}
        transformers.LlamaForCausalLM(config).save_pretrained(folder, max_shard_size="8KB")
        for size, is_sharded in (("8KB", True), ("8KB", True), ("1GB", False), ("8KB", True)):
            state = transformers.LlamaForCausalLM(config).state_dict()
            sc.save(folder, state, max_shard_size=size)
            names = os.listdir(folder)
            assert ("model.safetensors" not in names) == is_sharded
            assert not any(name.startswith("model-00001-of") for name in names)
            loaded = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
            torch.testing.assert_close(loaded, state, atol=0, rtol=0)
    """
    run_python(program, env={"HF_HUB_OFFLINE": "1"}, timeout=280)
