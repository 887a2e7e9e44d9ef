"""From files as people save them to plain data. `jaxopt_ima.formats.reading` validates the result."""
