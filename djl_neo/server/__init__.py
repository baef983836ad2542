"""Life inside DJL Serving: its log, the start of a worker, and launching the server itself."""
