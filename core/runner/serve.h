/* The runner: serves one host, on the socket that is its standard input. */
#pragma once

/* Returns when the host has gone, or has left it idle. */
int kiln__serve_main(const char *folder, const char *helper);
