"""What the compiler and the planner both know about a graph: loading, symbolic shapes, inputs and outputs."""
