/* The keeper: a process that starts one warm worker and stays its tracer, as a tracer must.
 *
 * Each job that the worker forks leads a process group, and what that group touches is the job's.
 * All else is the worker's, and so an input of every job; when any of that changes, the worker is
 * replaced. */
#pragma once

/* Serves the line that is its standard input, until nobody holds the other end. */
int kiln__keeper_main(const char *folder, const char *helper);
