"""What a pipeline will spend, how accurate it will be and what it will take, from public facts alone.

Read `plan` first. It gathers the findings of `accuracy`, `losses` and `needs` into a `result`.
"""
