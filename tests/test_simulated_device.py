"""Run `device_checks.py` on the simulated device, in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import simulated_device


@pytest.mark.skipif(not simulated_device.IS_SUPPORTED, reason="This torch has no Python backend for a custom device")
def test_training_and_tools_run_on_simulated_device():
    checks = Path(__file__).with_name("device_checks.py")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", str(checks)]
    environment = os.environ | {"XPROTONET_TEST_DEVICE": simulated_device.DEVICE}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
