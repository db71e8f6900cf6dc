"""From real numbers to whole ones, with HiGHS."""
