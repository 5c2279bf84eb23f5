// One invocation for each element. Layouts and types are those of the generated function.
  let i = {{ "integer(group)" if wide else "group" }} * {{ threads }} + thread;
  if (i < COUNT) { element(i); }
