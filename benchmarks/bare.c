/* The bare work of a workload: read, decode, and scale into a reused buffer. It checks nothing,
   shares no code with crossfeed's loop, and is compiled for the very CPU that runs it. */
#define _GNU_SOURCE
#include <stdint.h>
#include <unistd.h>

typedef int (*Inflate)(void *, const void *, size_t, void *, size_t, size_t *);
typedef int (*Blosc)(const void *, void *, size_t, int);

typedef struct {
    Inflate inflate;
    void *inflater;
    Blosc blosc;
    unsigned char *stored, *decoded;
    float *batch;
    int64_t batch_values, position, is_float;
    float low, width;
} Work;

void scale(Work *work, const unsigned char *values, int64_t count) {
    if (work->position + count > work->batch_values) work->position = 0;
    float *restrict out = work->batch + work->position;
    const float low = work->low, factor = 1 / work->width, *floats = (const float *)values;
    if (work->is_float) for (int64_t i = 0; i < count; i++) out[i] = (floats[i] - low) * factor;
    else for (int64_t i = 0; i < count; i++) out[i] = values[i] * factor;
    work->position += count;
}

/* Each read is a descriptor, an offset and a size. `values` of each are scaled, from what `slot`
   bytes are decoded. With no values, it goes straight into the batch. Returns the failures. */
int run(Work *work, const int64_t *reads, int64_t count, int64_t slot, int64_t values) {
    int failures = 0;
    for (const int64_t *read = reads; read < reads + 3 * count; read += 3) {
        void *to = work->inflate || work->blosc ? work->stored : work->decoded;
        if (!values) {
            if (work->position + read[2] / 4 > work->batch_values) work->position = 0;
            to = work->batch + work->position, work->position += read[2] / 4;
        }
        failures += pread(read[0], to, read[2], read[1]) != read[2];
        if (work->inflate) failures += !!work->inflate(work->inflater, to, read[2], work->decoded, slot, 0);
        if (work->blosc) failures += work->blosc(to, work->decoded, slot, 1) != slot;
        scale(work, work->decoded, values);
    }
    return failures;
}
