"""`python -m topdown`."""

import sys

from topdown.cli import main

sys.exit(main())
