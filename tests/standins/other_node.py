"""Runs djl-neo as a node would that cannot see the folder in HIDDEN, and kills it after the layer in KILLED_AFTER."""

import os
import signal
import sys

from djl_neo import cli
from djl_neo.progress import Progress
from djl_neo.quantize import snapshots


def hide(event, arguments):
    if event in ("open", "os.mkdir", "os.listdir", "os.scandir") and str(arguments[0]).startswith(os.environ["HIDDEN"]):
        raise FileNotFoundError(arguments[0])


def show(progress, done):
    if progress.label == "Quantizing layer" and str(done) == os.environ.get("KILLED_AFTER"):
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    sys.addaudithook(hide)
    Progress.show, snapshots._SHARE_OF_TIME = show, 1e6
    sys.exit(cli.main(sys.argv[1:]))
