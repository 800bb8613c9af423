/* Checks each box against its source and the output, reads it, and hands it to the kernels.

   A box is checked on a copy of its numbers, so no other thread can change them afterwards. */
#define _POSIX_C_SOURCE 200809L
#define _FILE_OFFSET_BITS 64
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "loop.h"

enum {
    SLAB_BYTES = 256 * 1024,   /* What is read at once must still be cached when it is converted. */
    WINDOW_BYTES = 1024 * 1024, /* Neighbouring chunks share a read of up to this size. */
    GAP_BYTES = 8 * 1024,      /* One more read costs about as much as passing over this. */
    SHORT_RUN = 16,
};

typedef struct {
    int rank;
    Axis axes[MAX_AXES + 1];
    int64_t span; /* From its first byte in the source to the end of its last. 0 if it is empty. */
} Shape;

typedef struct {
    int64_t start;
    char *to;
} Place;

typedef struct {
    int64_t offset, size, skipped;
} Chunk;

typedef struct {
    Job *job;
    int descriptor;
    Buffer slab, window;
    int64_t window_start, window_stop;
    int64_t file_bytes; /* 0 until it is asked for. */
    Chunk latest;
    const char *decoded; /* The values of `latest`, or NULL. */
} Reader;

static bool read_fully(int descriptor, char *to, int64_t size, int64_t offset) {
    while (size > 0) {
        ssize_t done = pread(descriptor, to, (size_t)(size < 1 << 30 ? size : 1 << 30), offset);
        if (done < 0 && errno == EINTR) continue;
        if (done <= 0) return false;
        to += done, size -= done, offset += done;
    }
    return true;
}

/* Says whether a step along `outer` is as long as a whole pass along `inner`, on both sides. */
static bool continues(Axis outer, Axis inner) {
    int64_t from, to;
    return !__builtin_mul_overflow(inner.count, inner.from, &from) && outer.from == from &&
           !__builtin_mul_overflow(inner.count, inner.to, &to) && outer.to == to;
}

/* Adds an inner axis. Axes that need no loop of their own are left out or merged. */
static bool add_axis(Shape *shape, Axis axis) {
    int64_t reach;
    if (axis.count == 1) return true;
    if (__builtin_mul_overflow(axis.count - 1, axis.from, &reach)) return false;
    if (__builtin_add_overflow(shape->span, reach, &shape->span)) return false;
    if (shape->rank && continues(shape->axes[shape->rank - 1], axis))
        axis.count *= shape->axes[--shape->rank].count;
    shape->axes[shape->rank++] = axis;
    return true;
}

/* Works out a box's shape, and how many bytes into its row of the output it begins. */
static bool shape_of(const Job *job, int64_t box, Shape *shape, int64_t *corner) {
    const int leading = job->out_rank - job->rank;
    const int64_t *part = job->parts ? job->parts + 2 * job->rank * box : NULL;
    bool is_empty = false;
    shape->rank = 0, shape->span = job->conversion.size, *corner = 0;
    for (int axis = 0; axis < job->rank; axis++) {
        const int64_t size = job->out_shape[leading + axis], stride = job->out_strides[leading + axis];
        const int64_t first = part ? part[axis] : 0, count = part ? part[job->rank + axis] : size;
        if (first < 0 || count < 0 || first > size || count > size - first) return false;
        is_empty |= !count;
        if (is_empty) continue;
        *corner += first * stride;
        if (!add_axis(shape, (Axis){count, job->strides[axis], stride})) return false;
    }
    if (!shape->rank) shape->axes[shape->rank++] = (Axis){1, job->conversion.size, 0};
    if (is_empty) shape->span = 0;
    return true;
}

static bool place_of(const Job *job, int64_t box, Place *place) {
    int64_t row = job->rows ? job->rows[box] : box, offset = 0;
    if (row < 0) return false;
    for (int axis = job->out_rank - job->rank; axis--;) {
        const int64_t size = job->out_shape[axis];
        if (!size) return false;
        offset += (row < size ? row : row % size) * job->out_strides[axis];
        row = row < size ? 0 : row / size;
    }
    *place = (Place){job->starts[box], job->out + offset};
    return !row && place->start >= 0;
}

static bool copy_axes(const Job *job, const Axis *axes, int rank, const char *from, char *to) {
    if (rank > 2) {
        for (int64_t i = 0; i < axes->count; i++)
            if (!copy_axes(job, axes + 1, rank - 1, from + i * axes->from, to + i * axes->to)) return false;
        return true;
    }
    Axis rows = rank == 2 ? axes[0] : (Axis){1, 0, 0}, run = axes[rank - 1];
    if (run.count < SHORT_RUN && rows.count > run.count && run.count * job->conversion.size < 2 * SHORT_RUN)
        return job->kernels->convert(&job->conversion, from, to, run, rows);
    return job->kernels->convert(&job->conversion, from, to, rows, run);
}

/* Reads as many steps of the first axis at once as lie close together and fit into a slab. */
static Status read_axes(Reader *reader, Axis *axes, int rank, int64_t offset, char *to) {
    const Conversion *conversion = &reader->job->conversion;
    const Axis outer = axes[0];
    int64_t step_bytes = conversion->size;
    bool is_close = true;
    for (int axis = rank; axis--;) {
        is_close &= axes[axis].from - step_bytes <= GAP_BYTES;
        if (axis) step_bytes += (axes[axis].count - 1) * axes[axis].from;
    }
    is_close &= step_bytes <= SLAB_BYTES;
    if (rank > 1 && !is_close) {
        Status status = DONE;
        for (int64_t i = 0; i < outer.count && !status; i++)
            status = read_axes(reader, axes + 1, rank - 1, offset + i * outer.from, to + i * outer.to);
        return status;
    }
    const bool is_copy = conversion->type == UNCHANGED && !conversion->swaps;
    if (is_copy && rank == 1 && outer.from == step_bytes && outer.to == step_bytes)
        return read_fully(reader->descriptor, to, outer.count * step_bytes, offset) ? DONE : GAVE_UP;

    const int64_t steps = !is_close ? 1 : outer.from ? 1 + (SLAB_BYTES - step_bytes) / outer.from : outer.count;
    bool is_sound = true;
    for (int64_t done = 0; done < outer.count && is_sound; done += axes->count) {
        axes->count = outer.count - done < steps ? outer.count - done : steps;
        const int64_t size = (axes->count - 1) * outer.from + step_bytes;
        if (!reserve(&reader->slab, (size_t)size)) return NO_MEMORY;
        is_sound = read_fully(reader->descriptor, reader->slab.bytes, size, offset + done * outer.from) &&
                   copy_axes(reader->job, axes, rank, reader->slab.bytes, to + done * outer.to);
    }
    *axes = outer;
    return is_sound ? DONE : GAVE_UP;
}

/* Reads a box of a file, with those after it that are evenly spaced and close. `*box` moves on. */
static Status read_run(Reader *reader, int64_t *box, Shape *shape, Place first) {
    const Job *job = reader->job;
    Axis run = {1, 0, 0};
    for (Place last = first, next; !job->parts && job->next[*box] >= 0; last = next) {
        if (!place_of(job, job->next[*box], &next) || next.start > INT64_MAX - shape->span) break;
        const int64_t from = next.start - last.start, to = next.to - last.to;
        if (from <= 0 || from - shape->span > GAP_BYTES) break;
        if (run.count > 1 && (from != run.from || to != run.to)) break;
        run = (Axis){run.count + 1, from, to}, *box = job->next[*box];
    }
    if (run.count == 1) return read_axes(reader, shape->axes, shape->rank, first.start, first.to);
    Shape joined;
    joined.rank = 0, joined.span = job->conversion.size;
    for (int axis = -1; axis < shape->rank; axis++)
        if (!add_axis(&joined, axis < 0 ? run : shape->axes[axis])) return BAD_BOX;
    return read_axes(reader, joined.axes, joined.rank, first.start, first.to);
}

static Chunk chunk_of(const Job *job, int64_t box) {
    return (Chunk){job->chunks[3 * box], job->chunks[3 * box + 1], job->chunks[3 * box + 2]};
}

/* Decodes a box's chunk. The chunks of later boxes that follow it in the file are read with it. */
static Status load_chunk(Reader *reader, int64_t box, Chunk chunk, char *target) {
    Job *job = reader->job;
    if (chunk.offset < reader->window_start || chunk.offset + chunk.size > reader->window_stop) {
        int64_t size = chunk.size;
        while ((box = job->next[box]) >= 0) {
            const Chunk later = chunk_of(job, box);
            if (later.offset < chunk.offset || later.offset - chunk.offset > size) break;
            if (later.offset - chunk.offset < size) continue;
            if (later.size < 0 || later.size > WINDOW_BYTES - size) break;
            size += later.size;
        }
        if (!reserve(&reader->window, (size_t)size)) return NO_MEMORY;
        if (!read_fully(reader->descriptor, reader->window.bytes, size, chunk.offset)) return GAVE_UP;
        reader->window_start = chunk.offset, reader->window_stop = chunk.offset + size;
    }
    reader->latest = chunk;
    reader->decoded = reader->window.bytes + (chunk.offset - reader->window_start);
    return decode(&job->decoder, &reader->decoded, (size_t)chunk.size, (uint64_t)chunk.skipped, target);
}

/* Says whether the values lie in the source in the order of the axes, as they do unless transposed. */
static bool is_in_order(const Shape *shape) {
    for (int axis = 1; axis < shape->rank; axis++)
        if (shape->axes[axis].from > shape->axes[axis - 1].from) return false;
    return true;
}

/* Says whether a box is an unchanged copy of its whole chunk, which the next box does not need. */
static bool takes_all(const Job *job, int64_t box, const Shape *shape) {
    const int64_t size = job->conversion.size, next = job->next[box];
    return job->conversion.type == UNCHANGED && !job->conversion.swaps && shape->rank == 1 &&
           shape->axes->from == size && shape->axes->to == size &&
           shape->span == (int64_t)job->decoder.chunk_bytes &&
           (next < 0 || chunk_of(job, next).offset != chunk_of(job, box).offset);
}

static Status read_from_chunk(Reader *reader, int64_t box, Shape *shape, Place place) {
    const Job *job = reader->job;
    const Chunk latest = reader->latest;
    Chunk chunk = chunk_of(job, box);
    const int64_t bytes = (int64_t)job->decoder.chunk_bytes;
    if (place.start > bytes - shape->span) return BAD_BOX;
    if (!chunk.size && job->fill) {
        Shape same = *shape;
        for (int axis = 0; axis < same.rank; axis++) same.axes[axis].from = 0;
        return copy_axes(job, same.axes, same.rank, job->fill, place.to) ? DONE : GAVE_UP;
    }
    if (reader->descriptor < 0) return BAD_BOX;
    if (chunk.size == WHOLE_FILE) {
        struct stat status;
        if (!reader->file_bytes && !fstat(reader->descriptor, &status)) reader->file_bytes = status.st_size;
        chunk.size = reader->file_bytes;
    }
    /* No filter grows data more than this. */
    if (chunk.size < 1 || chunk.size > 2 * bytes + 4096) return GAVE_UP;
    if (chunk.offset < 0 || chunk.offset > INT64_MAX / 2) return GAVE_UP;
    if (!job->decoder.filter_count && chunk.size == bytes && bytes > SLAB_BYTES / 4 && is_in_order(shape))
        return read_axes(reader, shape->axes, shape->rank, chunk.offset + place.start, place.to);
    if (!reader->decoded || chunk.offset != latest.offset || chunk.size != latest.size ||
        chunk.skipped != latest.skipped) {
        const Status status = load_chunk(reader, box, chunk, takes_all(job, box, shape) ? place.to : NULL);
        if (status) return status;
        if (reader->decoded == place.to) {
            reader->decoded = NULL;
            return DONE;
        }
    }
    return copy_axes(job, shape->axes, shape->rank, reader->decoded + place.start, place.to) ? DONE : GAVE_UP;
}

static Status copy_from(Reader *reader, const Source *source) {
    const Job *job = reader->job;
    Status status = DONE;
    Shape shape;
    int64_t corner = 0;
    reader->decoded = NULL, reader->window_start = reader->window_stop = reader->file_bytes = 0;
    for (int64_t box = source->first; box >= 0 && !status; box = job->next[box]) {
        Place place;
        if ((job->parts || box == source->first) && !shape_of(job, box, &shape, &corner)) return BAD_BOX;
        if (!shape.span) continue;
        if (!place_of(job, box, &place) || place.start > INT64_MAX - shape.span) return BAD_BOX;
        place.to += corner;
        if (job->chunks) {
            status = read_from_chunk(reader, box, &shape, place);
        } else if (reader->descriptor < 0) {
            if (place.start + shape.span > source->memory_bytes) return BAD_BOX;
            const char *from = source->memory + place.start;
            status = copy_axes(job, shape.axes, shape.rank, from, place.to) ? DONE : GAVE_UP;
        } else {
            status = read_run(reader, &box, &shape, place);
        }
    }
    return status;
}

Status copy_boxes(Job *job, const Source *sources, int64_t source_count) {
    Reader reader = {.job = job};
    Status status = DONE;
    for (const Source *source = sources; source < sources + source_count && !status; source++) {
        reader.descriptor = source->path ? open(source->path, O_RDONLY | O_CLOEXEC) : source->descriptor;
        status = source->path && reader.descriptor < 0 ? GAVE_UP : copy_from(&reader, source);
        if (source->path && reader.descriptor >= 0) close(reader.descriptor);
    }
    finish_streaming();
    free(reader.slab.bytes);
    free(reader.window.bytes);
    free_decoder(&job->decoder);
    return status;
}
