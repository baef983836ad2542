import errno
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from djl_neo import logs
from djl_neo.errors import InputError


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), "/cache/x"), "option.build_cache_dir"),
        (Exception("Error while serializing: I/O error: No space left on device (os error 28)"), "cache prune"),
        (RuntimeError("CUDA out of memory. Tried to allocate 2 GiB"), "option.calib_batch_size"),
        (MemoryError(), "option.calib_size"),
        (ModuleNotFoundError("No module named 'boto3'"), "install"),
        (PermissionError(errno.EACCES, "Permission denied", "/model"), "access"),
    ],
)
def test_a_failure_of_the_host_gets_its_remedy(error, remedy):
    assert logs.is_explained(error)
    assert str(error) in logs.one_line(error) and remedy in logs.one_line(error)


@given(st.text())
def test_any_message_becomes_one_line(text):
    assert len(logs.one_line(ValueError(text)).splitlines()) == 1


def test_a_long_message_keeps_its_remedy():
    line = logs.one_line(InputError("cause " + "x" * 100_000 + "; remedy"))
    assert line.startswith("cause") and line.endswith("; remedy") and len(line) < 2100


def test_secrets_are_masked_and_settings_are_not(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefghij")
    monkeypatch.setenv("OPTION_MAX_NUM_TOKENS", "16777216")
    monkeypatch.setenv("OPTION_SMOOTHQUANT_PER_TOKEN", "true")

    text = "hf_abcdefghij 16777216 true https://me:pass@host/a?X-Amz-Signature=f00&b=1"
    assert logs.mask(text) == "*** 16777216 true https://***@host/a?X-Amz-Signature=***&b=1"
