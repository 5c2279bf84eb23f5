"""The planner: from a graph and bounds on its lengths to kernels and one arena. It needs no device."""
