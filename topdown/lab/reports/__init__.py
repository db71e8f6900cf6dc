"""The one kit from which the lab's reports are made: `builder` first, then `words` and `plots`."""
