"""Users' tables, as they save them: the one place that turns files into checked columns."""
