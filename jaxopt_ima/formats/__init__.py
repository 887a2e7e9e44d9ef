"""From files as people save them to plain data. `jaxopt_ima.reading` validates the result."""
