"""`python -m forkgym_servers` is `gym`, for a program that knows its Python but not its PATH."""

from forkgym_servers.cli.main import main

if __name__ == "__main__":
    main()
