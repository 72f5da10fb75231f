"""From documents to token files. Imports no torch."""
