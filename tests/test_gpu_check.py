import os
import subprocess
import sys
from pathlib import Path


def test_with_no_gpu_the_check_says_so_and_passes_nothing(tmp_path):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OUT": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("gpu_check")]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 2
    assert "--rehearse" in done.stderr
    assert not done.stdout
    assert not list(tmp_path.iterdir())
