"""The processes in which users' rewards, tools and environments run, so that one that hangs or dies harms no other.

A `Host` asks its node's fork server for a process, and then talks to that process over a socket of their own.
"""
