"""JOINED: say what formats is for."""
