"""From users' files, as they save them, to checked areas and records."""
