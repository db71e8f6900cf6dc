"""A release as the files that an office publishes. Nothing here reads the confidential input."""
