"""`python -m topdown`."""

import sys

from topdown.cli.entry import main

sys.exit(main())
