"""Files and records, each read into a `Table`."""
