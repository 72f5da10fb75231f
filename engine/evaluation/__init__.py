"""`check`: holds a layout against one process."""
