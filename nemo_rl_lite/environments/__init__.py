"""Environments: classes of which one instance serves one episode. docs/environments.md says how to write one."""
