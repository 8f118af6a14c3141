/* From sequences of tokens to a batch: ids, labels, masks, positions and document boundaries. */
#include "kernel.h"

#include <string.h>

enum { IGNORE = -100 };

typedef uint16_t Narrow __attribute__((aligned(1), may_alias));
typedef uint32_t Wide __attribute__((aligned(1), may_alias));

/* Write the tokens from `first` up to `stop` as ids, and those `shift` later as their labels. */
VECTORIZED static void widen(int64_t *restrict ids, int64_t *restrict labels, Tokens from,
                             int64_t shift, int64_t first, int64_t stop) {
    const Narrow *narrow = (const Narrow *)from.ids;
    const Wide *wide = (const Wide *)from.ids;
    if (from.id_size == 2)
        for (int64_t i = first; i < stop; i++) ids[i] = narrow[i], labels[i] = narrow[i + shift];
    else
        for (int64_t i = first; i < stop; i++) ids[i] = wide[i], labels[i] = wide[i + shift];
}

VECTORIZED static void fill(int64_t *to, int64_t value, int64_t count) {
    for (int64_t i = 0; i < count; i++) to[i] = value;
}

VECTORIZED static void fill_narrow(int32_t *to, int32_t value, int64_t count) {
    for (int64_t i = 0; i < count; i++) to[i] = value;
}

VECTORIZED static void count_up(int64_t *to, int64_t first, int64_t count) {
    for (int64_t i = 0; i < count; i++) to[i] = first + i;
}

/* Return the first place from `at` up to `end` where a flag is `wanted`, or `end`. */
VECTORIZED static int64_t next_flag(const uint8_t *flags, uint8_t flag, bool wanted, int64_t at,
                                    int64_t end) {
    const uint64_t each = UINT64_C(0x0101010101010101) * flag, others = wanted ? 0 : each;
    uint64_t differ;
    for (; end - at >= 128; at += 128) {
        const Words *some = (const Words *)(flags + at);
        Words any = (some[0] ^ others) | (some[1] ^ others) | (some[2] ^ others) | (some[3] ^ others);
        if ((any[0] | any[1] | any[2] | any[3]) & each) break;
    }
    for (; end - at >= 8; at += 8) {
        memcpy(&differ, flags + at, 8);
        if ((differ = (differ ^ others) & each)) return at + __builtin_ctzll(differ) / 8;
    }
    while (at < end && !(flags[at] & flag) == wanted) at++;
    return smaller(at, end);
}

/* Count positions from 0 in the batch's next `size` places, and note them as one document. */
static void add_document(Batch *batch, int64_t at, int64_t size) {
    count_up(batch->positions + at, 0, size);
    batch->edges[batch->document_count] = (int32_t)at;
    if (batch->documents) fill_narrow(batch->documents + at, (int32_t)batch->document_count, size);
    batch->document_count++;
    if (size > batch->longest) batch->longest = size;
}

static void add_padding(Batch *batch, Form form, int64_t first_position, int64_t size) {
    int64_t at = batch->tokens;
    fill(batch->ids + at, form.pad_id, size);
    fill(batch->labels + at, IGNORE, size);
    if (batch->mask) fill(batch->mask + at, 0, size);
    if (form.isolated && size) add_document(batch, at, size);
    else if (form.left) fill(batch->positions + at, 0, size);
    else if (batch->positions) count_up(batch->positions + at, first_position, size);
    batch->tokens += size;
}

/* Add the first `size` of a sequence's `length` tokens. One more may be the last one's target. */
static void add_tokens(Batch *batch, Form form, Tokens from, int64_t length, int64_t size) {
    int64_t at = batch->tokens, shift = form.shifted, end = smaller(size + shift, length);
    int64_t *labels = batch->labels + at, *mask = batch->mask ? batch->mask + at : NULL;
    widen(batch->ids + at, labels, from, shift, 0, end - shift);
    if (size && end - shift < size) widen(batch->ids + at, labels, from, 0, size - 1, size);
    for (int64_t token = shift; token < size + shift;) {
        int64_t first = next_flag(from.flags, TARGET, true, token, end);
        int64_t stop = next_flag(from.flags, TARGET, false, first, end);
        if (first == end) first = stop = size + shift;
        fill(labels + token - shift, IGNORE, first - token);
        if (shift) fill(mask + token - shift, 0, first - token), fill(mask + first - shift, 1, stop - first);
        token = stop;
    }
    if (mask && !shift) fill(mask, 1, size);
    if (batch->positions && !form.isolated) count_up(batch->positions + at, 0, size);
    for (int64_t first = 0; form.isolated && first < end;) { /* none predicts the next document */
        int64_t next = next_flag(from.flags, START, true, first + 1, end);
        if (first >= shift) labels[first - shift] = IGNORE;
        if (first && shift) mask[first - shift] = 0;
        if (first < size) add_document(batch, at + first, smaller(next, size) - first);
        first = next;
    }
    batch->tokens += size;
}

bool build_batch(Tokens tokens, Form form, Batch *batch) {
    for (int64_t i = 0; i < tokens.count; i++) {
        int64_t length = tokens.lengths[i], size = smaller(length, form.width);
        if (length < 0 || length > tokens.size) return false;
        int64_t padding = form.padded ? form.width - size : 0;
        if (size + padding > batch->capacity - batch->tokens) return false;
        if (form.left) add_padding(batch, form, 0, padding);
        add_tokens(batch, form, tokens, length, size);
        if (!form.left) add_padding(batch, form, size, padding);
        tokens.ids += length * tokens.id_size, tokens.flags += length, tokens.size -= length;
    }
    if (batch->edges) batch->edges[batch->document_count] = (int32_t)batch->tokens;
    return true;
}
