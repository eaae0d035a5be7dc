"""Runs a plain torch function eagerly, as a traced graph, or as a compiled one."""
