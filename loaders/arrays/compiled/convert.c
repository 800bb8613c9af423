/* The inner loops, compiled once for each instruction set.

   They repeat the conversions of core/conversion.py bit for bit, so the build must not fuse a
   multiplication with an addition. A test holds the compiler to each loop marked "vector". */
#include <math.h>
#include <string.h>

#include "loop.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))

bool is_valid(const Conversion *c) {
    static const int64_t sizes[TYPE_COUNT] = {0, 1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8};
    if (c->type < 0 || c->type >= TYPE_COUNT || c->size < 1) return false;
    if (c->swaps && c->size != 2 && c->size != 4 && c->size != 8) return false;
    if (c->type == UNCHANGED) return c->out_size == c->size;
    if (c->type < UNSIGNED) return c->size == sizes[c->type] && c->out_size == sizeof(float);
    return (c->size == 1 || c->size == 2 || c->size == 4) && (c->out_size == 4 || c->out_size == 8);
}

INLINE void move_each(const char *from, char *to, Axis run, size_t size) {
    for (int64_t i = 0; i < run.count; i++) memcpy(to + i * run.to, from + i * run.from, size);
}

static void move(const char *from, char *to, Axis run, int64_t size) {
    if (run.from == size && run.to == size) memcpy(to, from, (size_t)(run.count * size));
    else if (size == 1) move_each(from, to, run, 1);
    else if (size == 2) move_each(from, to, run, 2);
    else if (size == 4) move_each(from, to, run, 4);
    else if (size == 8) move_each(from, to, run, 8);
    else move_each(from, to, run, (size_t)size);
}

/* Values may lie at any address, so they are loaded with memcpy. */
#define EACH(T, statement)                         \
    for (size_t i = 0; i < count; i++) {           \
        T value;                                   \
        memcpy(&value, from + i * sizeof value, sizeof value); \
        statement;                                 \
    }
#define SWAP(T, swapped) EACH(T, value = swapped(value); memcpy(to + i * sizeof value, &value, sizeof value))

INLINE void swap_bytes(const char *restrict from, char *restrict to, size_t count, int64_t size) {
    if (size == 2) SWAP(uint16_t, __builtin_bswap16) /* vector */
    if (size == 4) SWAP(uint32_t, __builtin_bswap32) /* vector */
    if (size == 8) SWAP(uint64_t, __builtin_bswap64) /* vector */
}

#define WIDEN(T, W) EACH(T, const W wide = value; memcpy(to + i * sizeof wide, &wide, sizeof wide))
#define WIDEN_TO(W, SIGN)                      \
    do {                                       \
        if (c->size == 1) WIDEN(SIGN##8_t, W)  \
        if (c->size == 2) WIDEN(SIGN##16_t, W) \
        if (c->size == 4) WIDEN(SIGN##32_t, W) \
    } while (0)

INLINE void widen(const Conversion *c, const char *restrict from, char *restrict to, size_t count) {
    if (c->type == UNSIGNED && c->out_size == 4) WIDEN_TO(uint32_t, uint); /* vector */
    if (c->type == UNSIGNED && c->out_size == 8) WIDEN_TO(uint64_t, uint); /* vector */
    if (c->type == SIGNED && c->out_size == 4) WIDEN_TO(int32_t, int);     /* vector */
    if (c->type == SIGNED && c->out_size == 8) WIDEN_TO(int64_t, int);     /* vector */
}

INLINE float from_half(uint16_t half) {
    uint32_t magnitude = half & 0x7fffu, bits, tiny_bits;
    /* No subnormal float32 takes part, since TensorFlow's threads flush those to zero. */
    float tiny = (float)(int32_t)magnitude * 0x1p-24f, result;
    memcpy(&tiny_bits, &tiny, sizeof tiny);
    bits = (magnitude << 13) + ((magnitude >= 0x7c00u ? 224u : 112u) << 23);
    bits = (magnitude < 0x400u ? tiny_bits : bits) | (uint32_t)(half & 0x8000u) << 16;
    memcpy(&result, &bits, sizeof bits);
    return result;
}

INLINE double clipped(double value, double low, double high) {
    value = value < low ? low : value;
    return value > high ? high : value;
}

/* float32 would round these integers into the range, so they are checked before. */
#define WIDE(T) EACH(T, outside |= ((double)value < low) | ((double)value > high); to[i] = (float)value)

/* Makes float32 of the values, and says whether they fit. */
INLINE bool to_floats(const Conversion *c, Type type, const char *restrict from, float *restrict to,
                      size_t count) {
    const double low = c->low, high = c->high;
    const double least = c->clips ? low : -HUGE_VAL, most = c->clips ? high : HUGE_VAL;
    int outside = 0, overflows = 0;
    switch (type) {
    case U1: EACH(uint8_t, to[i] = value) break;             /* vector */
    case I1: EACH(int8_t, to[i] = value) break;              /* vector */
    case U2: EACH(uint16_t, to[i] = value) break;            /* vector */
    case I2: EACH(int16_t, to[i] = value) break;             /* vector */
    case F2: EACH(uint16_t, to[i] = from_half(value)) break; /* vector */
    case U4: WIDE(uint32_t) break;                           /* vector */
    case I4: WIDE(int32_t) break;                            /* vector */
    case U8: WIDE(uint64_t) break;                           /* AVX2 cannot convert these two. */
    case I8: WIDE(int64_t) break;
    default:
        EACH(double, value = clipped(value, least, most); to[i] = (float)value; /* vector */
             overflows |= (fabs(value) >= 0x1.ffffffp127) & (fabs(value) < HUGE_VAL))
    }
    return !overflows && !(c->checks && outside);
}

#define IS_GAP(x) ((x == u.gap) | (x == u.other_gap) | (x < u.least) | (x > u.most))

/* Makes float32 of packed values that are float32 already, and says whether they fit. */
INLINE bool unpack(const Conversion *c, const char *restrict from, float *restrict to, size_t count) {
    _Alignas(64) double wide[BLOCK];
    const Unpacking u = c->unpacking;
    const float factor = (float)u.factor, addend = (float)u.addend;
    if (u.is_wide) {
        EACH(float, wide[i] = (double)(IS_GAP(value) ? NAN : value) * u.factor + u.addend) /* vector */
        return to_floats(c, F8, (const char *)wide, to, count);
    }
    if (u.scales) EACH(float, to[i] = (IS_GAP(value) ? NAN : value) * factor + addend) /* vector */
    if (!u.scales) EACH(float, to[i] = IS_GAP(value) ? NAN : value)                    /* vector */
    return true;
}

/* Clips, checks and scales float32. The two flags are constants wherever this is inlined. */
INLINE bool finish_as(const Conversion *c, const char *restrict from, char *restrict to, size_t count,
                      bool clips, bool scales) {
    const float low = (float)c->low, high = (float)c->high;
    const float subtrahend = c->subtrahend, divisor = c->divisor;
    const float factor = c->factor, addend = c->addend;
    int inside = -1;
    for (size_t i = 0; i < count; i++) { /* vector */
        float value;
        memcpy(&value, from + i * sizeof value, sizeof value);
        if (clips) value = value < low ? low : value;
        if (clips) value = value > high ? high : value;
        inside &= -((value >= low) & (value <= high));
        if (scales) value = (value - subtrahend) / divisor * factor + addend;
        memcpy(to + i * sizeof value, &value, sizeof value);
    }
    return inside || !c->checks;
}

INLINE bool finish(const Conversion *c, const char *from, char *to, size_t count) {
    if (c->clips && c->scales) return finish_as(c, from, to, count, true, true);
    if (c->scales) return finish_as(c, from, to, count, false, true);
    if (c->clips) return finish_as(c, from, to, count, true, false);
    return finish_as(c, from, to, count, false, false);
}

INLINE float float_at(const char *floats, size_t index) {
    float value;
    memcpy(&value, floats + index * sizeof value, sizeof value);
    return value;
}

/* Standardizes the values that are bound for `to`, and for each `run.to` bytes after it. */
INLINE void standardize(const Conversion *c, float *restrict values, const char *to, Axis run) {
    const char *const means = c->means, *const deviations = c->deviations;
    const size_t count = (size_t)run.count;
    size_t place = ((uintptr_t)to - (uintptr_t)c->origin) / sizeof(float) % c->period;
    if (run.to == sizeof(float)) {
        for (size_t i = 0; i < count; i++) /* vector */
            values[i] = (values[i] - float_at(means, place + i)) / float_at(deviations, place + i);
        return;
    }
    const size_t step = (size_t)run.to / sizeof(float) % c->period;
    for (size_t i = 0; i < count; i++) {
        values[i] = (values[i] - float_at(means, place)) / float_at(deviations, place);
        place += step - (place + step < c->period ? 0 : c->period);
    }
}

INLINE bool convert_block(const Conversion *c, const char *from, char *to, Axis run) {
    _Alignas(64) char packed[BLOCK * 8], swapped[BLOCK * 8];
    _Alignas(64) float floats[BLOCK], unpacked[BLOCK], finished[BLOCK];
    const size_t count = (size_t)run.count;
    if (run.from != c->size) {
        move(from, packed, (Axis){run.count, run.from, c->size}, c->size);
        from = packed;
    }
    if (c->swaps) {
        swap_bytes(from, swapped, count, c->size);
        from = swapped;
    }
    if (c->type == UNCHANGED) {
        move(from, to, (Axis){run.count, c->size, run.to}, c->size);
        return true;
    }
    if (c->type >= UNSIGNED) {
        char *const spare = c->swaps ? packed : swapped;
        widen(c, from, run.to == c->out_size ? to : spare, count);
        if (run.to != c->out_size) move(spare, to, (Axis){run.count, c->out_size, run.to}, c->out_size);
        return true;
    }
    if (c->type != F4) {
        if (!to_floats(c, (Type)c->type, from, floats, count)) return false;
        from = (const char *)floats;
    }
    if (c->unpacks) {
        if (!unpack(c, from, unpacked, count)) return false;
        from = (const char *)unpacked;
    }
#ifdef __x86_64__
    const bool streams = c->streams && run.to == sizeof(float) && (uintptr_t)to % 64 == 0 && count % 16 == 0;
#else
    const bool streams = false;
#endif
    const bool is_direct = run.to == sizeof(float) && !streams && !c->period;
    if (!finish(c, from, is_direct ? to : (char *)finished, count)) return false;
    if (c->period) standardize(c, finished, to, run);
#ifdef __x86_64__
    for (size_t i = 0; streams && i < count; i += 4) _mm_stream_ps((float *)to + i, _mm_load_ps(finished + i));
#endif
    if (!is_direct && !streams) move((char *)finished, to, (Axis){run.count, sizeof(float), run.to}, sizeof(float));
    return true;
}

/* Copies rows of at least `piece` bytes, in pieces of which the last overlaps the one before. */
INLINE void move_rows(const char *from, char *to, Axis rows, size_t bytes, size_t piece) {
    for (int64_t row = 0; row < rows.count; row++) {
        const char *source = from + row * rows.from;
        char *target = to + row * rows.to;
        for (size_t done = 0; done + piece < bytes; done += piece) memcpy(target + done, source + done, piece);
        memcpy(target + bytes - piece, source + bytes - piece, piece);
    }
}

INLINE bool convert(const Conversion *c, const char *from, char *to, Axis rows, Axis run) {
    /* The rows of a patch are so short that a call of memcpy for each would take most of the time. */
    const bool is_copy = c->type == UNCHANGED && !c->swaps && run.from == c->size && run.to == c->size;
    const size_t bytes = is_copy ? (size_t)(run.count * c->size) : 0;
    if (bytes >= 4 && bytes <= 256) {
        if (bytes >= 16) move_rows(from, to, rows, bytes, 16);
        else move_rows(from, to, rows, bytes, 4);
        return true;
    }
    for (int64_t row = 0; row < rows.count; row++) {
        const char *source = from + row * rows.from;
        char *target = to + row * rows.to;
        if (c->type == UNCHANGED && !c->swaps) {
            move(source, target, run, c->size);
            continue;
        }
        for (int64_t done = 0; done < run.count; done += BLOCK) {
            Axis block = {run.count - done < BLOCK ? run.count - done : BLOCK, run.from, run.to};
            if (!convert_block(c, source + done * run.from, target + done * run.to, block)) return false;
        }
    }
    return true;
}

#define PLANE(n) to[i * size + n] = from[n * count + i]

/* The shuffle filter stores the first bytes of all values, then their second bytes, and so on. */
INLINE void unshuffle(const char *restrict from, char *restrict to, size_t bytes, size_t size) {
    const size_t count = bytes / size;
    if (size == 2) {
        for (size_t i = 0; i < count; i++) PLANE(0), PLANE(1); /* vector */
    } else if (size == 4) {
        for (size_t i = 0; i < count; i++) PLANE(0), PLANE(1), PLANE(2), PLANE(3); /* vector */
    } else if (size == 8) {
        for (size_t i = 0; i < count; i++) /* vector */
            PLANE(0), PLANE(1), PLANE(2), PLANE(3), PLANE(4), PLANE(5), PLANE(6), PLANE(7);
    } else {
        for (size_t n = 0; n < size; n++)
            for (size_t i = 0; i < count; i++) PLANE(n);
    }
    memcpy(to + count * size, from + count * size, bytes % size);
}

#define KERNELS(name, attributes)                                                                   \
    attributes static bool convert_##name(const Conversion *c, const char *from, char *to,          \
                                          Axis rows, Axis run) {                                    \
        return convert(c, from, to, rows, run);                                                     \
    }                                                                                               \
    attributes static void unshuffle_##name(const char *from, char *to, size_t bytes, size_t size) { \
        unshuffle(from, to, bytes, size);                                                           \
    }                                                                                               \
    static const Kernels name = {#name, convert_##name, unshuffle_##name};

KERNELS(baseline, )

#ifdef __x86_64__
KERNELS(AVX2, __attribute__((target("avx2"))))

const Kernels *const *usable_kernels(void) {
    static const Kernels *const all[] = {&AVX2, &baseline, NULL};
    return __builtin_cpu_supports("avx2") ? all : all + 1;
}

void finish_streaming(void) { _mm_sfence(); }
#else
const Kernels *const *usable_kernels(void) {
    static const Kernels *const all[] = {&baseline, NULL};
    return all;
}

void finish_streaming(void) {}
#endif
