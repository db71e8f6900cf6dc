"""What every room uses: arrays, the schema, errors, limits, files, the terminal and Dask."""
