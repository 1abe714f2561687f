"""The console script. It lies outside the package, so that starting it does not import torch."""

import os
import sys
from importlib.metadata import distribution


def main() -> None:
    command = str(distribution("quantgemm").locate_file("quantgemm/bin/quantgemm"))
    os.execv(command, ["quantgemm", *sys.argv[1:]])
