"""Documents from users' files and datasets: finding, decoding and reading them. Imports no torch."""
