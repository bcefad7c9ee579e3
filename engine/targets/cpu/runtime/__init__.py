"""Memory and threads of the host, and loading machine code into this process."""
