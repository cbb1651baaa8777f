"""The programs: the HTTP service, its embedded model and the command line."""
