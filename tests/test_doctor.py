import pytest
import torch

from divid import doctor

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="describes a machine whose GPU cannot be used")


def test_a_gpu_that_pytorch_does_not_see_is_not_ok_unless_it_is_hidden_on_purpose(tmp_path, monkeypatch):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(doctor, "_DEVICE_FILES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    report = doctor.examine()
    assert not report["ok"]
    assert "does not see this machine's NVIDIA GPU" in doctor.describe(report)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert doctor.examine()["ok"]


def test_a_gpu_on_which_every_check_is_skipped_is_not_ok(monkeypatch):
    """PyTorch is made to report a T4, for which there are no kernels."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "T4")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    report = doctor.examine()
    assert (report["ok"], report["backend"]) == (False, "torch")
    assert "no kernel can run on cuda:0" in doctor.describe(report)
