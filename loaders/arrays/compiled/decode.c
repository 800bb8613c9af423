/* Undoes the filters of a chunk, with codecs that other packages have loaded already.

   It accepts nothing that storage/codecs.py would refuse. */
#include <dlfcn.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "loop.h"

enum { CHECKSUM_BYTES = 4, LZ4_HEADER_BYTES = 12, BLOSC_HEADER_BYTES = 16 };

static uint32_t (*fletcher32)(const void *, size_t);
static uint32_t (*crc32c)(uint32_t, const void *, size_t), (*crc32)(uint32_t, const void *, size_t);
static void *(*deflate_new)(void), *(*zstd_new)(void);
static void (*deflate_free)(void *);
static int (*deflate_decode)(void *, const void *, size_t, void *, size_t, size_t *);
static int (*gzip_decode)(void *, const void *, size_t, void *, size_t, size_t *, size_t *);
static size_t (*zstd_free)(void *), (*zstd_decode)(void *, void *, size_t, const void *, size_t);
static int (*lz4_decode)(const char *, char *, int, int);
static unsigned (*lzf_decode)(const void *, unsigned, void *, unsigned);
static int (*blosc_validate)(const void *, size_t, size_t *);
static int (*blosc_decode)(const void *, void *, size_t, int);

static const struct {
    Filter filter;
    const char *name;
    void *function;
} symbols[] = {
    {FLETCHER32, "H5_checksum_fletcher32", &fletcher32},
    {DEFLATE, "libdeflate_alloc_decompressor", &deflate_new},
    {DEFLATE, "libdeflate_free_decompressor", &deflate_free},
    {DEFLATE, "libdeflate_zlib_decompress", &deflate_decode},
    {ZSTD, "ZSTD_createDCtx", &zstd_new},
    {ZSTD, "ZSTD_freeDCtx", &zstd_free},
    {ZSTD, "ZSTD_decompressDCtx", &zstd_decode},
    {LZ4, "LZ4_decompress_safe", &lz4_decode},
    {LZF, "lzf_decompress", &lzf_decode},
    {BLOSC, "blosc_cbuffer_validate", &blosc_validate},
    {BLOSC, "blosc_decompress_ctx", &blosc_decode},
    {GZIP, "libdeflate_alloc_decompressor", &deflate_new},
    {GZIP, "libdeflate_free_decompressor", &deflate_free},
    {GZIP, "libdeflate_gzip_decompress_ex", &gzip_decode},
    {LZ4_BLOCK, "LZ4_decompress_safe", &lz4_decode},
    {CRC32C, "crc32c_extend", &crc32c},
    {LISTED_CRC32, "libdeflate_crc32", &crc32},
};

static bool linked[FILTER_COUNT] = {[SHUFFLE] = true};

bool is_linked(Filter filter) { return filter < FILTER_COUNT && linked[filter]; }

bool link_filter(Filter filter, const char *library) {
    if (filter >= FILTER_COUNT || linked[filter]) return is_linked(filter);
    void *handle = dlopen(library, RTLD_NOW | RTLD_LOCAL); /* It stays open for good. */
    if (!handle) return false;
    for (size_t i = 0; i < sizeof symbols / sizeof *symbols; i++) {
        if (symbols[i].filter != filter) continue;
        void *address = dlsym(handle, symbols[i].name);
        if (!address) return false;
        memcpy(symbols[i].function, &address, sizeof address);
    }
    return linked[filter] = true;
}

bool reserve(Buffer *buffer, size_t size) {
    if (size > buffer->size) {
        free(buffer->bytes);
        buffer->bytes = malloc(size);
        buffer->size = buffer->bytes ? size : 0;
    }
    return size <= buffer->size;
}

static uint64_t big_endian(const char *bytes, int count) {
    uint64_t number = 0;
    for (int i = 0; i < count; i++) number = number << 8 | (unsigned char)bytes[i];
    return number;
}

static uint32_t little_endian(const char *bytes) { return __builtin_bswap32((uint32_t)big_endian(bytes, 4)); }

/* A header gives the size of the whole and of a block. Each block follows its stored size. */
static bool decode_lz4(const char *data, size_t size, char *out, size_t wanted) {
    if (size < LZ4_HEADER_BYTES || big_endian(data, 8) != wanted) return false;
    size_t block = big_endian(data + 8, 4), position = LZ4_HEADER_BYTES;
    if (!block) return false;
    for (size_t done = 0; done < wanted; done += block) {
        if (size - position < 4) return false;
        size_t stored = big_endian(data + position, 4);
        size_t part = wanted - done < block ? wanted - done : block;
        position += 4;
        if (stored > size - position) return false;
        if (stored == part) memcpy(out + done, data + position, part); /* It did not shrink. */
        else if (lz4_decode(data + position, out + done, (int)stored, (int)part) != (int)part) return false;
        position += stored;
    }
    return true;
}

static bool undo(Decoder *decoder, Filter filter, const char *data, size_t size, char *out, size_t wanted) {
    size_t found = 0, used = 0;
    if (!size || size > INT_MAX || wanted > INT_MAX) return false;
    switch (filter) {
    case SHUFFLE:
        if (size == wanted) decoder->kernels->unshuffle(data, out, size, decoder->item_bytes);
        return size == wanted;
    case DEFLATE:
        if (!decoder->deflate && !(decoder->deflate = deflate_new())) return false;
        return !deflate_decode(decoder->deflate, data, size, out, wanted, &found) && found == wanted;
    case GZIP:
        if (!decoder->deflate && !(decoder->deflate = deflate_new())) return false;
        if (gzip_decode(decoder->deflate, data, size, out, wanted, &used, &found)) return false;
        return used == size && found == wanted;
    case LZ4_BLOCK: /* It follows its decoded size. */
        if (size <= 4 || little_endian(data) != wanted) return false;
        return lz4_decode(data + 4, out, (int)size - 4, (int)wanted) == (int)wanted;
    case ZSTD:
        if (!decoder->zstd && !(decoder->zstd = zstd_new())) return false;
        return zstd_decode(decoder->zstd, out, wanted, data, size) == wanted;
    case LZ4:
        return decode_lz4(data, size, out, wanted);
    case LZF:
        return lzf_decode(data, (unsigned)size, out, (unsigned)wanted) == wanted;
    case BLOSC: /* Blosc trusts its header. */
        if (size < BLOSC_HEADER_BYTES || blosc_validate(data, size, &found) || found != wanted) return false;
        return blosc_decode(data, out, wanted, 1) == (int)wanted;
    default:
        return false;
    }
}

static bool checksum_holds(Filter filter, const char *data, size_t size) {
    if (size <= CHECKSUM_BYTES) return false;
    size -= CHECKSUM_BYTES;
    return little_endian(data + size) == (filter == CRC32C ? crc32c(0, data, size) : fletcher32(data, size));
}

Status decode(Decoder *decoder, const char **data, size_t size, uint64_t skipped, char *target) {
    Filter applied[MAX_FILTERS];
    size_t count = 0, wanted = decoder->chunk_bytes;
    for (int place = 0; place < decoder->filter_count; place++) {
        Filter filter = decoder->filters[place];
        if (skipped >> place & 1 || (filter == SHUFFLE && decoder->item_bytes == 1)) continue;
        applied[count++] = filter;
        if (filter == FLETCHER32 || filter == CRC32C) wanted += CHECKSUM_BYTES;
    }
    for (int turn = 0; count--;) {
        if (applied[count] == LISTED_CRC32) {
            if (crc32(0, *data, size) != skipped >> 32) return GAVE_UP;
            continue;
        }
        if (applied[count] == FLETCHER32 || applied[count] == CRC32C) {
            if (!checksum_holds(applied[count], *data, size)) return GAVE_UP;
            size -= CHECKSUM_BYTES, wanted -= CHECKSUM_BYTES;
            continue;
        }
        char *out = count ? NULL : target; /* No checksum is left then, so `wanted` is the chunk's size. */
        if (!out) {
            Buffer *buffer = &decoder->buffers[turn++ % 2];
            if (!reserve(buffer, wanted)) return NO_MEMORY;
            out = buffer->bytes;
        }
        if (!undo(decoder, applied[count], *data, size, out, wanted)) return GAVE_UP;
        *data = out, size = wanted;
    }
    return size == decoder->chunk_bytes ? DONE : GAVE_UP;
}

void free_decoder(Decoder *decoder) {
    free(decoder->buffers[0].bytes);
    free(decoder->buffers[1].bytes);
    if (decoder->deflate) deflate_free(decoder->deflate);
    if (decoder->zstd) zstd_free(decoder->zstd);
}
