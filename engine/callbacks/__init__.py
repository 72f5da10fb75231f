"""The `Callback` interface, and the built-in callbacks that keywords turn on."""
