"""The `local` kernel set, and the output head that both sets share."""
