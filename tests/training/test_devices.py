"""What happens on machines unlike this one, with stand-ins for their hardware."""

import os
import subprocess
import sys

import pytest
import torch

from pictures import DATA
from serving import in_process
from steadygaze_training.devices import fast_precision

WITHOUT_BATCH_NORM = """
import torch
from steadygaze_training.train.distributed import joined_processes
with joined_processes() as processes:
    processes.average([])
    processes.average([rank := torch.tensor([float(processes.rank)])])
    assert rank.item() == 0.5
"""


def test_evaluating_with_device_cpu_never_touches_a_gpu_that_is_there(stripes_folder, tmp_path, untouchable_gpu):
    what = DATA / "format-1", "--limit", 3, "--only", "unaware"
    assert not in_process("evaluate", *what, "--data", stripes_folder, "--out", tmp_path / "out", "--device", "cpu")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_training_on_an_absent_gpu_is_refused(tmp_path):
    assert "no working GPU" in in_process("train", "small", "--out", tmp_path / "out", "--device", "cuda")


@pytest.mark.parametrize("native", [False, True])
def test_a_gpu_without_bf16_computes_in_fp32(native, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: native or including_emulation)
    monkeypatch.setattr(torch, "autocast", lambda *_, enabled: enabled)
    assert fast_precision(torch.device("cuda")) is native


def test_a_missing_compiler_is_noticed_before_training(tmp_path):
    script = "import torch, steadygaze_training.devices as d; print(d.can_compile(torch.device('cpu')))"
    bare = os.environ | {"CXX": "absent", "CC": "absent", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", script], env=bare, capture_output=True, text=True)
    assert (result.stdout, "without torch.compile" in result.stderr) == ("False\n", True)


def test_processes_can_share_a_network_that_has_no_running_statistics(tmp_path):
    (tmp_path / "script.py").write_text(WITHOUT_BATCH_NORM)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    result = subprocess.run(
        [*torchrun, "--nproc-per-node", "2", tmp_path / "script.py"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
