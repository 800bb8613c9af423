/* The part of the compiled loop that makes dense rows of a sparse matrix. */
#ifndef CROSSFEED_SCATTER_H
#define CROSSFEED_SCATTER_H

#include "loop.h"

#pragma GCC visibility push(hidden)

/* Row `rows[i]` of the output gets the next `counts[i]` entries, and zeros elsewhere. */
typedef struct {
    const void *values, *indices; /* Each has `entries` items. */
    int64_t entries, value_size, index_size;
    int is_float;
    const int64_t *rows, *counts;
    int64_t row_count;
    int64_t width;          /* Of the matrix. */
    const uint32_t *places; /* For each column, 1 + its place in the output, or 0. NULL keeps all. */
    char *out;              /* It is contiguous, and has the type of the values. */
    int64_t out_rows, out_width;
} Scatter;

Status scatter_rows(const Scatter *);

#pragma GCC visibility pop
#endif
