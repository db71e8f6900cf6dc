"""From a release to what an office publishes. Nothing here reads the confidential input."""
