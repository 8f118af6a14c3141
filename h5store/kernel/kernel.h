/* The compiled loops of loading. They keep no state, and know nothing of Python.
 *
 * Each checks every index against the size of its array. One that meets anything unusual gives
 * up, and the numpy code then does the work again, and says what is wrong.
 */
#ifndef H5STORE_KERNEL_H
#define H5STORE_KERNEL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "Stores are little-endian."
#endif

/* Compile a function twice, and choose by the processor when the module is loaded. */
#if defined(__x86_64__) && defined(__GLIBC__)
#define VECTORIZED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORIZED
#endif

/* 32 bytes at any address */
typedef uint64_t Words __attribute__((vector_size(32), aligned(1), may_alias));

/* XXH3_64bits_withSeed, from the xxhash package. */
typedef uint64_t (*Hash)(const void *data, size_t size, uint64_t seed);

/* The bits of a token's flags */
enum { TARGET = 1, START = 2, SECOND = 4 };

/* Where one token sequence lies in a block, in bytes. A field that is not there is at -1.
 * Bit fields have the first token in a byte's highest bit. */
typedef struct {
    int64_t size, width, id_size;
    int64_t ids, loss_mask, doc_start, token_types, length;
} Fields;

typedef struct {
    int64_t descriptor; /* -1 while the file is not open */
    int64_t offset;     /* of its first block */
    uint64_t seed;
} Shard;

/* Shard s holds the tokens from edges[s] up to edges[s + 1], in blocks. */
typedef struct {
    const Shard *shards;
    const int64_t *edges;
    int64_t count;
    int read_flags;
    Hash hash;
} Shards;

/* The checked blocks that are at hand. Neighbouring runs often share one. */
typedef struct {
    uint8_t *blocks;
    int64_t room, shard, first, count;
} Window;

/* Sequences of tokens, end to end. The arrays have room for `size` tokens. */
typedef struct {
    uint8_t *ids, *flags;
    int64_t *lengths;
    int64_t count, size, id_size;
} Tokens;

/* Another program's file of ids, which has no checksums. */
typedef struct {
    int descriptor;
    int64_t offset, id_limit;
    const int64_t *edges; /* each document's first token, and then the number of tokens */
    int64_t documents;
} IdFile;

typedef struct {
    bool shifted, isolated, padded, left;
    int64_t width, pad_id;
} Form;

/* Each array has room for `capacity` tokens, and `edges` for one more. Those not needed are NULL. */
typedef struct {
    int64_t *ids, *labels, *mask, *positions;
    int32_t *edges, *documents;
    int64_t capacity;
    int64_t tokens, document_count, longest; /* results */
} Batch;

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

/* read.c */
int64_t read_runs(Shards from, Fields block, Window window, const int64_t *starts, Tokens out);
int64_t read_ids(IdFile from, const int64_t *starts, Tokens out);

/* batch.c */
bool build_batch(Tokens tokens, Form form, Batch *batch);

/* best_fit.c */
int64_t best_fit(const int64_t *lengths, const int64_t *longest_first, int64_t count, int64_t width,
                 int64_t *order, int64_t *counts);

#endif
