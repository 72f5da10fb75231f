"""What a model is: one typed spec of parts. Importing it registers the parts' keywords and checks, and no torch."""

from pretrain_engine.models import spec  # noqa: F401
