"""The built-in algorithm plugins, one package per family."""
