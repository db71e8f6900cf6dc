"""Everything that is particular to the United States: its schema, settings and file formats.

Read `census` first. `pl94` and `ppmf` import the Bureau's files, and `pl94_export` and `ppmf_export` write
them. `synth` makes up a `country`, with the details of `dhc`. `pipelines` writes a pipeline for any of these.
"""
