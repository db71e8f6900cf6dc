"""The version of topdown. It rises whenever the same measurements may give other tables."""

VERSION = "0.3.0"
