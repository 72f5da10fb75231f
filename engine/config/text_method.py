"""The version of the way in which text and conversations become tokens.

It is a part of the names in the text cache, so that a new run never gets tokens that an older version made. A run
records the version with which it began, and goes on with the tokens that it has had.
"""

FIRST_TEXT_METHOD = 1
TEXT_METHOD = 2  # raise it whenever the same input gets other tokens, or another mask
