"""Starting runs, here or through Slurm, and looking after them. Imports no torch but in torchrun itself."""
