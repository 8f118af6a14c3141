/* Reads of runs of tokens: from checked blocks, and from other programs' files of ids. */
#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64
#include "kernel.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

enum { CHECKSUM_BYTES = 8, READ_BYTES = 1 << 16 };

/* Return the part that holds a number, or -1. Part p reaches from edges[p] up to edges[p + 1]. */
static int64_t part_of(const int64_t *edges, int64_t parts, int64_t number) {
    int64_t low = 0, high = parts;
    while (high - low > 1) {
        int64_t middle = low + (high - low) / 2;
        if (edges[middle] <= number) low = middle;
        else high = middle;
    }
    return parts > 0 && 0 <= edges[low] && edges[low] <= number && number < edges[low + 1] ? low : -1;
}

static bool read_bytes(int64_t descriptor, int64_t offset, int64_t size, int flags, uint8_t *out) {
    if (descriptor < 0 || descriptor > INT_MAX) return false;
#ifdef RWF_NOWAIT
    struct iovec into = {out, (size_t)size};
    return preadv2((int)descriptor, &into, 1, offset, flags) == size;
#else
    return pread((int)descriptor, out, (size_t)size, offset) == size;
#endif
}

/* Read the blocks that a window names, and compare each with its checksum. */
static bool read_window(Shards from, int64_t size, Window window) {
    if (!window.room) return false;
    Shard shard = from.shards[window.shard];
    int64_t offset;
    if (__builtin_mul_overflow(window.first, size, &offset)) return false;
    if (__builtin_add_overflow(offset, shard.offset, &offset) || offset < 0) return false;
    if (!read_bytes(shard.descriptor, offset, window.count * size, from.read_flags, window.blocks))
        return false;
    for (int64_t i = 0; i < window.count; i++) {
        const uint8_t *block = window.blocks + i * size;
        uint64_t stored, seed = shard.seed ^ (uint64_t)(window.first + i);
        memcpy(&stored, block + size - CHECKSUM_BYTES, CHECKSUM_BYTES);
        if (from.hash(block, (size_t)(size - CHECKSUM_BYTES), seed) != stored) return false;
    }
    return true;
}

/* Put each of a byte's bits in a byte of its own, the highest first. */
static uint64_t spread(uint64_t byte) {
    return byte * UINT64_C(0x8040201008040201) >> 7 & UINT64_C(0x0101010101010101);
}

/* Flip `flag` for each token whose bit is not the `usual` one: all ones, or all zeros. */
static void flip_unusual(uint8_t *flags, uint8_t flag, const uint8_t *bits, uint64_t usual,
                         int64_t first, int64_t count) {
    int64_t done = 0;
    for (; done < count && (first + done) % 8; done++)
        flags[done] ^= ((bits[(first + done) / 8] ^ usual) >> (7 - (first + done) % 8) & 1) * flag;
    for (bits += (first + done) / 8; count - done >= 8;) {
        uint64_t word = 0, eight;
        int64_t bytes = count - done >= 64 ? 8 : 1;
        if (bytes == 8) memcpy(&word, bits, 8), word ^= usual;
        else word = (uint8_t)(*bits ^ usual);
        while (word) { /* mostly, 64 tokens in a row are usual */
            int place = __builtin_ctzll(word) & ~7;
            memcpy(&eight, flags + done + place, 8);
            eight ^= spread(word >> place & 0xFF) * flag;
            memcpy(flags + done + place, &eight, 8);
            word &= ~(UINT64_C(0xFF) << place);
        }
        bits += bytes, done += 8 * bytes;
    }
    for (int bit = 7; done < count; done++, bit--) flags[done] ^= ((*bits ^ usual) >> bit & 1) * flag;
}

static void copy_tokens(Tokens out, int64_t at, const uint8_t *block, Fields from, int64_t first,
                        int64_t count) {
    uint8_t *to = out.ids + at * from.id_size;
    const uint8_t *ids = block + from.ids + first * from.id_size;
    if (to != ids) memcpy(to, ids, (size_t)(count * from.id_size));
    if (!out.flags) return;
    uint8_t *flags = memset(out.flags + at, from.loss_mask >= 0 ? TARGET : 0, (size_t)count);
    if (from.loss_mask >= 0) flip_unusual(flags, TARGET, block + from.loss_mask, UINT64_MAX, first, count);
    if (from.doc_start >= 0) flip_unusual(flags, START, block + from.doc_start, 0, first, count);
    if (from.token_types >= 0) flip_unusual(flags, SECOND, block + from.token_types, 0, first, count);
}

/* Copy a run to place `at` of the output. Return its length, which ends where a block's padding
 * begins, or -1. */
static int64_t copy_run(Shards from, Fields fields, Window *window, int64_t start, int64_t length,
                        Tokens out, int64_t at) {
    for (int64_t done = 0; done < length;) {
        int64_t shard = part_of(from.edges, from.count, start + done);
        if (shard < 0) return -1;
        int64_t token = start + done - from.edges[shard], number = token / fields.width;
        int64_t in_shard = smaller(length - done, from.edges[shard + 1] - start - done);
        Window own = {out.ids + (at + done) * fields.id_size, 1, shard, number, 1}, *held = window;
        /* One whole block is read where its ids belong. The next run's go over the rest of it. */
        bool is_whole = token % fields.width == 0 && in_shard == fields.width && !fields.ids;
        if (is_whole && window->room && (out.size - at - done) * fields.id_size >= fields.size) {
            if (!read_window(from, fields.size, *(held = &own))) return -1;
        } else if (shard != window->shard || number < window->first || number - window->first >= window->count) {
            int64_t count = smaller((token + in_shard - 1) / fields.width + 1 - number, window->room);
            *window = (Window){window->blocks, window->room, shard, number, count};
            if (!read_window(from, fields.size, *window)) return -1;
        }
        const uint8_t *block = held->blocks + (number - held->first) * fields.size;
        uint32_t filled = (uint32_t)fields.width;
        if (fields.length >= 0) memcpy(&filled, block + fields.length, 4);
        int64_t first = token % fields.width, wanted = smaller(in_shard, fields.width - first);
        int64_t count = filled > first ? smaller(wanted, filled - first) : 0;
        copy_tokens(out, at + done, block, fields, first, count);
        done += count;
        if (count < wanted) return done;
    }
    return length;
}

/* Ask the system for the blocks of a run, as far as they lie in its first shard. */
static void ask_for(Shards from, Fields block, int64_t start, int64_t length) {
#ifdef POSIX_FADV_WILLNEED
    int64_t number = part_of(from.edges, from.count, start);
    if (number < 0 || length <= 0 || length > INT32_MAX) return;
    Shard shard = from.shards[number];
    uint64_t token = (uint64_t)(start - from.edges[number]), width = (uint64_t)block.width;
    uint64_t first = token / width, stop = (token + (uint64_t)length - 1) / width + 1;
    posix_fadvise((int)shard.descriptor, (off_t)((uint64_t)shard.offset + first * (uint64_t)block.size),
                  (off_t)((stop - first) * (uint64_t)block.size), POSIX_FADV_WILLNEED);
#endif
}

/* Copy runs of tokens end to end, correct their lengths, and return their sum or -1. A window
 * that comes with blocks holds all of them, and no file is read. */
int64_t read_runs(Shards from, Fields block, Window window, const int64_t *starts, Tokens out) {
    if (!window.blocks) {
        for (int64_t run = 0; run < out.count; run++) { /* give up before any work is wasted */
            int64_t shard = part_of(from.edges, from.count, starts[run]);
            if (out.lengths[run] && (shard < 0 || from.shards[shard].descriptor < 0)) return -1;
        }
        window = (Window){NULL, READ_BYTES / block.size + 2, -1, 0, 0};
        if (!(window.blocks = malloc((size_t)(window.room * block.size)))) return -1;
    }
    int64_t at = 0;
    for (int64_t run = 0; at >= 0 && run < out.count; run++) {
        int64_t length = out.lengths[run];
        bool fits = 0 <= length && length <= out.size - at;
        errno = EAGAIN; /* a read of which only a part is in the page cache sets none */
        length = fits ? copy_run(from, block, &window, starts[run], length, out, at) : -1;
        if (length < 0 && fits && from.read_flags && errno == EAGAIN) {
            /* The disk is cold. Ask for all the rest at once, and do this run again, waiting. */
            for (int64_t later = run; later < out.count; later++)
                ask_for(from, block, starts[later], out.lengths[later]);
            from.read_flags = 0, window.shard = -1, run--;
            continue;
        }
        out.lengths[run] = length;
        at = length < 0 ? -1 : at + length;
    }
    if (window.room) free(window.blocks);
    return at;
}

VECTORIZED static int64_t largest_id(const uint8_t *ids, int64_t count, int64_t id_size) {
    uint16_t narrow, most_narrow = 0;
    uint32_t wide, most_wide = 0;
    for (int64_t i = 0; id_size == 2 && i < count; i++) {
        memcpy(&narrow, ids + 2 * i, 2);
        most_narrow = narrow > most_narrow ? narrow : most_narrow;
    }
    for (int64_t i = 0; id_size == 4 && i < count; i++) {
        memcpy(&wide, ids + 4 * i, 4);
        most_wide = wide > most_wide ? wide : most_wide;
    }
    return id_size == 2 ? most_narrow : most_wide;
}

/* Read runs of a file's ids, which are all targets. Return their number or -1. */
int64_t read_ids(IdFile from, const int64_t *starts, Tokens out) {
    int64_t at = 0;
    memset(out.flags, TARGET, (size_t)out.size);
    for (int64_t run = 0; run < out.count; run++) {
        int64_t start = starts[run], length = out.lengths[run], offset;
        if (length < 0 || length > out.size - at) return -1;
        if (!length) continue;
        int64_t document = part_of(from.edges, from.documents, start), size = length * out.id_size;
        if (document < 0 || from.edges[from.documents] < 0) return -1;
        if (length > from.edges[from.documents] - start) return -1;
        if (__builtin_mul_overflow(start, out.id_size, &offset)) return -1;
        if (__builtin_add_overflow(offset, from.offset, &offset) || offset < 0) return -1;
        if (pread(from.descriptor, out.ids + at * out.id_size, (size_t)size, offset) != size) return -1;
        for (; document < from.documents && from.edges[document] < start + length; document++)
            if (from.edges[document] >= start) out.flags[at + from.edges[document] - start] |= START;
        at += length;
    }
    return largest_id(out.ids, at, out.id_size) < from.id_limit ? at : -1;
}
