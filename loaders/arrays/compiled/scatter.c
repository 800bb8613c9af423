/* Makes dense rows of the entries of a sparse matrix.

   Each number is checked on a copy, so no other thread can change it afterwards. */
#include <string.h>

#include "scatter.h"

typedef bool AddRow(const Scatter *, int64_t first, int64_t stop, void *row);

/* Values are added, since entries with the same index stand for their sum. Integers wrap. */
#define ADD_ROW(name, Value, Index)                                                   \
    static bool name(const Scatter *job, int64_t first, int64_t stop, void *row) {    \
        const Value *values = job->values;                                            \
        const Index *indices = job->indices;                                          \
        const uint32_t *places = job->places;                                         \
        const uint64_t width = (uint64_t)job->width, kept = (uint64_t)job->out_width; \
        Value *out = row;                                                             \
        for (int64_t entry = first; entry < stop; entry++) {                          \
            uint64_t column = (uint64_t)(int64_t)indices[entry];                      \
            if (column >= width) return false;                                        \
            if (places) column = (uint64_t)places[column] - 1;                        \
            if (column < kept) out[column] = (Value)(out[column] + values[entry]);    \
        }                                                                             \
        return true;                                                                  \
    }
#define ADD_ROWS(name, Value) ADD_ROW(name##_32, Value, int32_t) ADD_ROW(name##_64, Value, int64_t)

ADD_ROWS(add_u1, uint8_t)
ADD_ROWS(add_u2, uint16_t)
ADD_ROWS(add_u4, uint32_t)
ADD_ROWS(add_u8, uint64_t)
ADD_ROWS(add_f4, float)
ADD_ROWS(add_f8, double)

static AddRow *add_row_for(const Scatter *job) {
    const bool wide = job->index_size == 8;
    if (!wide && job->index_size != 4) return NULL;
    switch (job->is_float ? -job->value_size : job->value_size) {
        case 1: return wide ? add_u1_64 : add_u1_32;
        case 2: return wide ? add_u2_64 : add_u2_32;
        case 4: return wide ? add_u4_64 : add_u4_32;
        case 8: return wide ? add_u8_64 : add_u8_32;
        case -4: return wide ? add_f4_64 : add_f4_32;
        case -8: return wide ? add_f8_64 : add_f8_32;
        default: return NULL;
    }
}

Status scatter_rows(const Scatter *job) {
    AddRow *add_row = add_row_for(job);
    if (!add_row || job->width < 0) return BAD_BOX;
    if (((uintptr_t)job->values | (uintptr_t)job->out) % (uintptr_t)job->value_size ||
        (uintptr_t)job->indices % (uintptr_t)job->index_size || (uintptr_t)job->places % sizeof(uint32_t))
        return GAVE_UP;
    const int64_t row_bytes = job->out_width * job->value_size;
    for (int64_t i = 0, first = 0; i < job->row_count; i++) {
        const int64_t row = job->rows[i], count = job->counts[i];
        if (row < 0 || row >= job->out_rows || count < 0 || count > job->entries - first) return BAD_BOX;
        char *to = job->out + row * row_bytes;
        memset(to, 0, (size_t)row_bytes);
        if (!add_row(job, first, first + count, to)) return GAVE_UP;
        first += count;
    }
    return DONE;
}
