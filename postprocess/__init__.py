"""From noisy measurements and public facts to consistent tables. Nothing here sees the input."""
