"""Tuned configs, as <environment>/<algorithm>.yaml."""
