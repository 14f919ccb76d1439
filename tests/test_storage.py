import os

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyro_bnn import storage

TYPES = [torch.float64, torch.float32, torch.bfloat16, torch.int64, torch.bool]


@pytest.fixture
def path(tmp_path):
    storage.write(tmp_path / "file", "thing", 2, {"a": torch.arange(50.0)}, {"b": np.float32(0.5)})
    return tmp_path / "file"


@given(st.lists(st.integers(0, 3), max_size=3), st.sampled_from(TYPES), st.text())
def test_tensors_come_back_as_they_were(tmp_path_factory, shape, dtype, text):
    path, tensor = tmp_path_factory.getbasetemp() / "any", (9 * torch.rand(shape)).to(dtype)
    turned = tensor.permute(list(range(len(shape)))[::-1])
    given = {"own": tensor, "shared": tensor, "turned": turned, "wide": tensor.expand(2, *shape)}
    storage.write(path, "thing", 1, given, [text, float("inf")])
    tensors, content, version = storage.read(path, "thing", 3)
    torch.testing.assert_close(tensors, given, rtol=0, atol=0)
    assert (content, version) == ([text, float("inf")], 1)
    assert tensors["turned"].is_contiguous() == turned.is_contiguous()


def test_a_file_that_is_cut_anywhere_is_called_truncated(path):
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="truncated"):
            storage.read(path, "thing", 2)


def test_other_files_are_refused_with_the_cause(path):
    assert storage.read_content(path, "thing", 2) == {"b": 0.5}
    with pytest.raises(ValueError, match=r"version 2.*up to 1: upgrade"):
        storage.read(path, "thing", 1)
    with pytest.raises(ValueError, match="is a pyro-bnn thing, not a posterior"):
        storage.read(path, "posterior", 2)
    path.write_bytes(path.read_bytes()[:-1] + b"\x00")
    with pytest.raises(ValueError, match="checksum"):
        storage.read(path, "thing", 2)
    safetensors.torch.save_file({"a": torch.ones(2)}, path)
    with pytest.raises(ValueError, match="holds tensors, but it is no thing"):
        storage.read(path, "thing", 2)
    torch.save({"a": torch.ones(2)}, path)
    with pytest.raises(ValueError, match="not safetensors"):
        storage.read(path, "thing", 2)
    with pytest.raises(FileNotFoundError, match="missing"):
        storage.read(path.with_name("missing"), "thing", 2)


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_failed_write_leaves_the_old_file_and_nothing_else(path, step, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    before = path.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(os, step, interrupt)
        with pytest.raises(KeyboardInterrupt):
            storage.write(path, "thing", 2, {}, None)
    with pytest.raises(TypeError, match="set cannot be saved as JSON"):
        storage.write(path, "thing", 2, {}, {1})
    with pytest.raises(FileNotFoundError, match="no folder"):
        storage.write(path.parent / "missing" / "file", "thing", 2, {}, None)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_a_link_and_a_private_mode_survive_a_write(path):
    link = path.with_name("link")
    link.symlink_to(path)
    path.chmod(0o600)
    storage.write(link, "thing", 2, {}, "new")
    assert storage.read(path, "thing", 2)[1] == "new"
    assert (link.is_symlink(), path.stat().st_mode & 0o777) == (True, 0o600)
