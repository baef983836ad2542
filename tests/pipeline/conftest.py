from tests.command_line import calibrations, model, run

__all__ = ["calibrations", "model", "run"]
