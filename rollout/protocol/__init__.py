"""Messages, params, results and errors: the only things, beside raw tensor bytes, that cross a process."""
