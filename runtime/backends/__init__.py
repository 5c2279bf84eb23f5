"""Backends allocate, compile and launch. Everything else is the planner's."""
