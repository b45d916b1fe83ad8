"""What runs inside the sandbox. It is mounted there alone, so it imports only itself and the standard library."""
