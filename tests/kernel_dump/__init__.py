"""Write out every generated kernel and launch list, and compare two such dumps."""
