"""Measures blockhaul beside its peers. See README.md in this directory."""
