"""The command line that runs gmb in a subprocess."""

import sys

GMB_COMMAND = (sys.executable, "-m", "gmb")
