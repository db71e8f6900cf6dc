"""Everything that is particular to the United States: its schema, settings and file formats.

Read `census` first. `pl94` imports the Bureau's summary files, `pl94_export` writes them, and `ppmf` does
both for microdata. `synth` makes up a country, with the details of `dhc`. `pipelines` serves all of these.
"""
