"""Statistics, tables, figures and HTML reports of runs."""
