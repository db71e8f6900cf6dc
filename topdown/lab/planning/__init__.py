"""What a pipeline will spend, how accurate it will be and what it will take, from public facts alone."""
