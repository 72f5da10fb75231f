"""Keywords: their declarations, defaults and checks. Imports no torch."""
