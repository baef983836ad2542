import logging
import sys

from djl_neo import progress


def test_a_log_gets_few_plain_lines_with_the_time_left(monkeypatch, caplog):
    now = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    caplog.set_level(logging.INFO, "djl_neo")
    layers = progress.Progress("Layer", 5)
    for done in range(1, 6):
        now[0] += 6
        layers.show(done)
    assert caplog.messages == ["Layer 1/5, 0:24 left", "Layer 3/5, 0:12 left", "Layer 5/5, took 0:30"]


def test_a_terminal_gets_a_bar(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    progress.Progress("Layer", 2).show(1)
    shown = capsys.readouterr().err
    assert "Layer:" in shown and "1/2" in shown
