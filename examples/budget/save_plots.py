"""Save the plots of a report as SVG files, numbered from 1. The tutorial's images come from here.

python examples/budget/save_plots.py out/budget/report.html out/budget/plot
"""

import base64
import re
import sys
from pathlib import Path

report, prefix = sys.argv[1:]
plots = re.findall(r'src="data:image/svg\+xml;base64,([^"]+)"', Path(report).read_text(encoding="utf-8"))
for number, plot in enumerate(plots, 1):
    Path(f"{prefix}-{number}.svg").write_bytes(base64.b64decode(plot))
