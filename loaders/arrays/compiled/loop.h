/* The compiled read loop copies boxes of values from files, chunks or memory into an array.

   It knows no file format and diagnoses nothing. At any fault it gives up, and the NumPy path reads
   again and names the cause. Only module.c touches Python, so the rest runs without the GIL. */
#ifndef CROSSFEED_LOOP_H
#define CROSSFEED_LOOP_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

enum { MAX_AXES = 64 }; /* As in NumPy. */

typedef enum { DONE, GAVE_UP, BAD_BOX, NO_MEMORY } Status;

/* convert.c */

enum { BLOCK = 1024 }; /* This many values pass through all stages within the CPU's first cache. */

/* The stored type of values that become float32. Those that keep their type are UNCHANGED, and
   integers that become wider ones are UNSIGNED or SIGNED. */
typedef enum { UNCHANGED, U1, U2, U4, U8, I1, I2, I4, I8, F2, F4, F8, UNSIGNED, SIGNED, TYPE_COUNT } Type;

/* Gaps become NaN, and the others are scaled: in float64 if `is_wide`, and otherwise in float32. */
typedef struct {
    int is_wide, scales;
    float gap, other_gap, least, most;
    double factor, addend;
} Unpacking;

typedef struct {
    int type;
    int64_t size, out_size; /* Of a stored value and of a converted one, in bytes. */
    int swaps, clips, checks, scales;
    bool unpacks; /* This comes first, and is for the types that float32 holds exactly. */
    Unpacking unpacking;
    bool streams; /* Whole cache lines of float32 go to memory without being cached. */
    double low, high;
    float subtrahend, divisor, factor, addend;
    /* Values are standardized last, if there are tables. Those repeat with `period` from `origin`
       in the output, and each runs on for BLOCK more floats. */
    const char *means, *deviations, *origin;
    size_t period;
} Conversion;

typedef struct {
    int64_t count, from, to; /* The two strides are in bytes. */
} Axis;

typedef struct {
    const char *name;
    /* Converts `rows` runs of values, and says whether all of them fit. */
    bool (*convert)(const Conversion *, const char *from, char *to, Axis rows, Axis run);
    void (*unshuffle)(const char *from, char *to, size_t bytes, size_t size);
} Kernels;

/* Lists the kernels that this CPU can run, the quickest first, and ends the list with NULL. */
const Kernels *const *usable_kernels(void);
bool is_valid(const Conversion *);
/* Makes streamed values visible to other threads. */
void finish_streaming(void);

/* decode.c */

typedef enum {
    SHUFFLE, FLETCHER32, DEFLATE, ZSTD, LZ4, LZF, BLOSC, GZIP, LZ4_BLOCK, CRC32C, LISTED_CRC32, FILTER_COUNT
} Filter;
enum { MAX_FILTERS = 32 };

typedef struct {
    char *bytes;
    size_t size;
} Buffer;

typedef struct {
    const Kernels *kernels;
    const unsigned char *filters; /* In the order in which the writer applied them. */
    int filter_count;
    size_t chunk_bytes, item_bytes;
    Buffer buffers[2];
    void *deflate, *zstd;
} Decoder;

bool link_filter(Filter, const char *library);
bool is_linked(Filter);
/* Makes room for `size` bytes. What the buffer held is lost if it grows. */
bool reserve(Buffer *, size_t size);
/* Points `*data` at the decoded chunk. A bit of `skipped` marks a filter that was not applied,
   and its upper half is the checksum for LISTED_CRC32. The last filter may write to `target`, if that
   is not NULL. */
Status decode(Decoder *, const char **data, size_t size, uint64_t skipped, char *target);
void free_decoder(Decoder *);

/* boxes.c */

enum { WHOLE_FILE = -1 }; /* The size of a chunk that fills its file. */

typedef struct {
    int descriptor;      /* Of an open file, or -1. */
    const char *path;    /* Of a file that must be opened, or NULL. */
    const char *memory;  /* Used if it is no file. */
    int64_t memory_bytes;
    int64_t first, last; /* Its first and last box. `Job.next` leads from one to the other. */
} Source;

/* Box `i` begins `starts[i]` bytes into its source or its decoded chunk, and has `strides` there.
   It fills the last `rank` axes of the output, at one place of the axes before them. */
typedef struct {
    const Kernels *kernels;
    Conversion conversion;
    const int64_t *next; /* The following box of the same source, or -1. */
    const int64_t *starts;
    const int64_t *rows;   /* The row-major number of each box's place. NULL means `i`. */
    const int64_t *parts;  /* A corner and a shape for each box. NULL means all of those axes. */
    const int64_t *chunks; /* An offset, a size and the skipped filters for each box, or NULL. */
    const char *fill;      /* The value of a chunk of size 0, or NULL. */
    Decoder decoder;
    int rank, out_rank;
    int64_t strides[MAX_AXES], out_shape[MAX_AXES], out_strides[MAX_AXES];
    char *out;
} Job;

Status copy_boxes(Job *, const Source *, int64_t source_count);

#pragma GCC visibility pop
#endif
