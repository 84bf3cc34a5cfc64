/* The keeper: a process that starts one warm worker and stays its tracer, as a tracer must.
 *
 * What a job and its descendants touch is the job's (lineage.h). All else is the worker's, and so
 * an input of every job; when any of that changes, or the worker's folder does, it is replaced. */
#pragma once

/* Serves the line that is its standard input, until nobody holds the other end. */
int kiln__keeper_main(const char *folder, const char *helper);
