"""Everything that is particular to the United States: its schema, settings and file formats.

The engine imports nothing from here.
"""
