"""The logger for progress and for counts of what was cut or skipped."""

import logging

logger = logging.getLogger("mcicjm")

# As in PyMC: speak up by default, and leave the output to any logging the user has set up.
if not logging.root.handlers:
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.StreamHandler())
