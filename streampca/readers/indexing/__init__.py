"""Read an outer index of an array or a source, from only the chunks that hold it."""
