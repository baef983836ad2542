"""Life inside DJL Serving: its protocol, its log, the start of a worker, and launching the server itself."""
